#include "core/words.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <strings.h>

#include "core/error.h"
#include "core/portable.h"

enum { SCALES = 5, SPELLINGS = 5, MAX_DIGITS = 20, MAX_COMPARED = 64 };

typedef struct scale {
    uint64_t factor;
    const char *names[SPELLINGS]; /* the first is the one that is written */
} scale;

static const struct {
    const char *example;
    scale scales[SCALES];
} units[] = {
    [PSD_UNIT_COUNT] = {"a whole number, such as 64 or 20M",
                        {{1, {""}},
                         {1000, {"K"}},
                         {1000000, {"M"}},
                         {1000000000, {"G", "B"}},
                         {1000000000000, {"T"}}}},
    [PSD_UNIT_BYTES] = {"a size, such as 512M or 1.5G",
                        {{1, {"B", ""}},
                         {1ULL << 10, {"KiB", "K", "KB", "Ki"}},
                         {1ULL << 20, {"MiB", "M", "MB", "Mi"}},
                         {1ULL << 30, {"GiB", "G", "GB", "Gi"}},
                         {1ULL << 40, {"TiB", "T", "TB", "Ti"}}}},
    [PSD_UNIT_MS] = {"a time with its unit, such as 500ms, 30s, 10min or 2h",
                     {{1, {"ms"}},
                      {1000, {"s", "sec", "second", "seconds"}},
                      {60000, {"min", "m", "minute", "minutes"}},
                      {3600000, {"h", "hour", "hours"}},
                      {86400000, {"d", "day", "days"}}}},
};

/* Zero for an unknown suffix. */
static uint64_t factor_of(psd_unit unit, const char *suffix)
{
    for (const scale *s = units[unit].scales; s < units[unit].scales + SCALES; s++)
        for (size_t i = 0; i < SPELLINGS && s->names[i]; i++)
            if (!strcasecmp(suffix, s->names[i]))
                return s->factor;
    return 0;
}

int psd_quantity_parse(const char *text, psd_unit unit, uint64_t *value)
{
    unsigned __int128 number = 0;
    unsigned __int128 divisor = 1;
    size_t digits = 0;
    bool point = false;
    const char *at = text;
    for (; digits < MAX_DIGITS; at++) {
        if (*at == '.' && !point) {
            point = true;
            continue;
        }
        if (!isdigit((unsigned char)*at))
            break;
        number = number * 10 + (unsigned)(*at - '0');
        divisor *= point ? 10 : 1;
        digits++;
    }
    at += strspn(at, " \t");
    uint64_t factor = !*at && !number ? 1 : factor_of(unit, at);
    /* "1.000" could be a thousand, so a fraction needs a suffix. */
    if (!digits || !factor || (point && factor == 1))
        return psd_fail(PSD_EINVAL, "\"%.40s\" is not %s", text, units[unit].example);
    number = number * factor / divisor;
    if (number > UINT64_MAX)
        return psd_fail(PSD_EINVAL, "\"%.40s\" is too large", text);
    *value = (uint64_t)number;
    return 0;
}

psd_word psd_quantity_exact(uint64_t value, psd_unit unit)
{
    const scale *s = units[unit].scales + (unit == PSD_UNIT_COUNT ? 0 : SCALES - 1);
    while (value % s->factor)
        s--;
    psd_word word;
    (void)snprintf(word.text, sizeof word.text, "%" PRIu64 "%s", value / s->factor,
                   value ? s->names[0] : "");
    return word;
}

psd_word psd_quantity_rounded(double value, psd_unit unit)
{
    const scale *s = units[unit].scales + SCALES - 1;
    while (s->factor > 1 && value < (double)s->factor)
        s--;
    psd_word word;
    (void)snprintf(word.text, sizeof word.text, "%.*f%s%s", s->factor > 1,
                   value / (double)s->factor, unit == PSD_UNIT_COUNT ? "" : " ", s->names[0]);
    return word;
}

/* Insertions and deletions needed. A changed letter thus costs two, which favours names that
 * contain what was typed. */
static size_t distance_between(const char *a, const char *b)
{
    size_t a_length = strnlen(a, MAX_COMPARED);
    size_t b_length = strnlen(b, MAX_COMPARED);
    size_t common[MAX_COMPARED + 1] = {0};
    for (size_t i = 0; i < a_length; i++) {
        size_t diagonal = 0;
        for (size_t j = 0; j < b_length; j++) {
            size_t above = common[j + 1];
            bool same = tolower((unsigned char)a[i]) == tolower((unsigned char)b[j]);
            common[j + 1] = same ? diagonal + 1 : PSD_MAX(above, common[j]);
            diagonal = above;
        }
    }
    return a_length + b_length - 2 * common[b_length];
}

void psd_nearest_offer(psd_nearest *nearest, const char *name)
{
    size_t distance = distance_between(nearest->typed, name);
    if (!nearest->name || distance < nearest->distance) {
        nearest->name = name;
        nearest->distance = distance;
    }
}
