#include "text.h"

#include <ctype.h>
#include <err.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <uninorm.h>
#include <unistr.h>

static bool opens_cell(const char *text, const char *quote, const char *separators)
{
    while (quote > text && !strchr(separators, quote[-1])) {
        if (!is_padding(*--quote, 0))
            return false;
    }
    return true;
}

/* What follows the closing quote, or the NUL if there is none. */
static char *skip_quoted(char *at, uint64_t *breaks)
{
    for (; *at; at++) {
        if (*at == '"' && *++at != '"')
            break;
        *breaks += *at == '\n' || (*at == '\r' && at[1] != '\n');
    }
    return at;
}

char *record_end(char *text, const char *separators, uint64_t *breaks)
{
    *breaks = 0;
    for (char *at = text;;) {
        at += strcspn(at, *separators ? "\n\r\"" : "\n\r");
        if (*at != '"')
            return at;
        at = opens_cell(text, at, separators) ? skip_quoted(at + 1, breaks) : at + 1;
    }
}

char *record_next(char *end)
{
    return end + (*end != 0) + (end[0] == '\r' && end[1] == '\n');
}

bool record_is_blank(const char *start, const char *end, const char *separators)
{
    for (; start < end; start++) {
        if (start[0] == '"' && start[1] == '"')
            start++;
        else if (!is_padding(*start, 0) && !strchr(separators, *start))
            return false;
    }
    return true;
}

int quoted_cell(char **cursor, char separator, span *cell, failure *why)
{
    char *start = *cursor + 1, *from = start, *to = start;
    while (*from != '"' || *++from == '"') {
        if (!*from)
            return fail(why, "a cell opens a quote that is never closed");
        *to++ = *from++;
    }
    *cell = trimmed(start, to);
    while (is_padding(*from, separator))
        from++;
    if (*from && *from != separator)
        return fail(why,
                    "text follows the closing quote of \"%s\"; inside quotes, write a quote twice",
                    excerpt_of(*cell).text);
    *cursor = *from ? from + 1 : NULL;
    return 0;
}

static bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

/* Data frames write 260 as 260.0 in any column that has a gap. */
static span without_zero_fraction(span cell)
{
    size_t length = cell.length;
    if (length < 3 || memcmp(cell.start + length - 2, ".0", 2) != 0)
        return cell;
    for (size_t i = cell.start[0] == '-'; i < length - 2; i++) {
        if (!is_digit(cell.start[i]))
            return cell;
    }
    return (span){cell.start, length - 2};
}

uint64_t text_hash(span cell, uint64_t seed)
{
    cell = without_zero_fraction(cell);
    const uint8_t *text = (const uint8_t *)cell.start;
    uint8_t highest = 0;
    for (size_t i = 0; i < cell.length; i++)
        highest = text[i] > highest ? text[i] : highest;
    /* Text below U+0300 is composed already. Text in another encoding counts as its bytes. */
    if (highest < 0xcc || u8_check(text, cell.length))
        return XXH3_64bits_withSeed(text, cell.length, seed);

    uint8_t buffer[256];
    size_t length = sizeof buffer;
    uint8_t *composed = u8_normalize(UNINORM_NFC, text, cell.length, buffer, &length);
    if (!composed)
        err(EXIT_FAILURE, "cannot normalise a cell");
    uint64_t hash = XXH3_64bits_withSeed(composed, length, seed);
    if (composed != buffer)
        free(composed);
    return hash;
}

bool read_unsigned(span cell, uint64_t *value)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < cell.length; i++) {
        if (!is_digit(cell.start[i]) || __builtin_mul_overflow(sum, 10, &sum) ||
            __builtin_add_overflow(sum, cell.start[i] - '0', &sum))
            return false;
    }
    *value = sum;
    return cell.length > 0;
}

bool read_number(span cell, double *value)
{
    uint64_t whole;
    cell = without_zero_fraction(cell);
    if (read_unsigned(cell, &whole)) {
        *value = (double)whole;
        return true;
    }
    char copy[64], *end;
    if (!cell.length || cell.length >= sizeof copy)
        return false;
    memcpy(copy, cell.start, cell.length);
    copy[cell.length] = 0;
    *value = strtod(copy, &end);
    return !*end && isfinite(*value);
}

bool read_label(span cell, float *label)
{
    static const char *const words[] = {"false", "true", "no", "yes"};
    double value;
    if (read_number(cell, &value)) {
        *label = value == 1;
        return value == 0 || value == 1;
    }
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
        if (cell.length == strlen(words[i]) && !strncasecmp(cell.start, words[i], cell.length)) {
            *label = (float)(i % 2);
            return true;
        }
    }
    return false;
}

uint64_t name_id(span name)
{
    uint64_t id = 0;
    char part[32];
    for (size_t done = 0; done < name.length;) {
        size_t length = 0;
        for (; length < sizeof part && done < name.length; done++) {
            unsigned char c = name.start[done];
            part[length++] = (char)(c == ' ' || c == '-' ? '_' : tolower(c));
        }
        id = XXH3_64bits_withSeed(part, length, id);
    }
    return id;
}

uint64_t name_id_of(const char *name)
{
    return name_id(trimmed(name, name + strlen(name)));
}

excerpt excerpt_of(span cell)
{
    excerpt shown = {{0}};
    size_t length = cell.length;
    if (length > sizeof shown.text - sizeof "...") {
        length = sizeof shown.text - sizeof "...";
        while (length && (cell.start[length] & 0xc0) == 0x80) /* inside a UTF-8 character */
            length--;
        memcpy(shown.text + length, "...", sizeof "...");
    }
    for (size_t i = 0; i < length; i++)
        shown.text[i] = iscntrl((unsigned char)cell.start[i]) ? '?' : cell.start[i];
    return shown;
}
