#include "cli/spec.h"

#include "core/portable.h"
#include "core/spec.h"

#define DEFAULT_RANGE 0.01F

psd_table_spec spec_default(psd_optimizer_kind kind)
{
    psd_table_spec spec = {.size = sizeof spec};
    (void)psd_optimizer_defaults(kind, &spec.optimizer);
    if (kind != PSD_CTR)
        spec.initializer = (psd_initializer){PSD_INIT_UNIFORM, -DEFAULT_RANGE, DEFAULT_RANGE};
    return spec;
}

static int optimizer_named(const char *name, psd_optimizer_kind *kind)
{
    psd_nearest nearest = {.typed = name};
    for (*kind = 0; psd_optimizer_name(*kind); ++*kind) {
        if (!strcasecmp(name, psd_optimizer_name(*kind)))
            return 0;
        psd_nearest_offer(&nearest, psd_optimizer_name(*kind));
    }
    return psd_fail(PSD_EINVAL, "there is no optimizer \"%.40s\"; the nearest is %s", name,
                    nearest.name);
}

static int initializer_named(const char *name, psd_initializer_kind *kind)
{
    for (*kind = 0; psd_initializer_name(*kind); ++*kind)
        if (!strcasecmp(name, psd_initializer_name(*kind)))
            return 0;
    return psd_fail(PSD_EINVAL, "\"%.40s\" is not constant, uniform or normal", name);
}

static bool uses(const psd_optimizer *optimizer, const psd_setting *setting)
{
    return setting->kinds >> optimizer->kind & 1;
}

static int set_named(psd_optimizer *optimizer, const char *name, double value)
{
    psd_nearest nearest = {.typed = name};
    for (const psd_setting *s = psd_settings; s < psd_settings + psd_setting_count; s++) {
        if (!uses(optimizer, s))
            continue;
        if (!strcasecmp(name, s->name)) {
            *psd_setting_in(optimizer, s) = value;
            return 0;
        }
        psd_nearest_offer(&nearest, s->name);
    }
    return psd_fail(PSD_EINVAL, "the %s optimizer has no setting \"%.40s\"; the nearest is %s",
                    psd_optimizer_name(optimizer->kind), name, nearest.name);
}

static int set_listed(psd_optimizer *optimizer, const char *list)
{
    do {
        char name[64];
        char number[64];
        int used;
        double value;
        if (sscanf(list, " %63[^=, ] = %63[^, ] %n", name, number, &used) != 2)
            return psd_fail(PSD_EINVAL, "\"%.40s\" is not NAME=NUMBER", list);
        PSD_TRY(parse_real(number, &value));
        PSD_TRY(set_named(optimizer, name, value));
        list += used + (list[used] == ',');
    } while (*list);
    return 0;
}

int optimizer_from_options(const request *r, psd_optimizer *optimizer)
{
    psd_optimizer_kind kind = optimizer->kind;
    if (r->values[OPT_OPTIMIZER])
        PSD_TRY(optimizer_named(r->values[OPT_OPTIMIZER], &kind));
    if (kind != optimizer->kind)
        PSD_TRY(psd_optimizer_defaults(kind, optimizer));
    PSD_TRY(
        option_real(r, OPT_RATE, kind == PSD_CTR ? &optimizer->ctr.scalar.rate : &optimizer->rate));
    if (kind == PSD_CTR)
        PSD_TRY(option_real(r, OPT_RATE, &optimizer->ctr.vector.rate));
    return r->values[OPT_SET] && set_listed(optimizer, r->values[OPT_SET]) < 0
               ? fail_option(OPT_SET)
               : 0;
}

static int parse_initializer(const char *text, psd_initializer *initializer)
{
    char name[16] = "";
    char numbers[2][64];
    int used = 0;
    int count =
        sscanf(text, "%15[^:]:%63[^,:]%n%*1[,:]%63s%n", name, numbers[0], &used, numbers[1], &used);
    PSD_TRY(initializer_named(name, &initializer->kind));
    bool constant = initializer->kind == PSD_INIT_CONSTANT;
    if (count != (constant ? 2 : 3) || text[used])
        return psd_fail(PSD_EINVAL, "write it as %s:%s", name, constant ? "A" : "A,B");
    double values[2] = {0};
    for (int i = 0; i + 1 < count; i++)
        PSD_TRY(parse_real(numbers[i], &values[i]));
    initializer->a = (float)values[0];
    initializer->b = (float)values[1];
    return 0;
}

int spec_from_options(const request *r, psd_table_spec *spec)
{
    psd_optimizer_kind before = spec->optimizer.kind;
    PSD_TRY(optimizer_from_options(r, &spec->optimizer));
    if ((before == PSD_CTR) != (spec->optimizer.kind == PSD_CTR))
        spec->initializer = spec_default(spec->optimizer.kind).initializer;
    uint64_t width = spec->width;
    uint64_t admit_after = spec->admit_after;
    PSD_TRY(option_quantity(r, OPT_WIDTH, PSD_UNIT_COUNT, spec->optimizer.kind == PSD_CTR ? 3 : 1,
                            PSD_MAX_WIDTH, &width));
    PSD_TRY(
        option_quantity(r, OPT_ADMIT_AFTER, PSD_UNIT_COUNT, 1, PSD_MAX_ADMIT_AFTER, &admit_after));
    PSD_TRY(option_quantity(r, OPT_SEED, PSD_UNIT_COUNT, 0, UINT64_MAX, &spec->seed));
    spec->width = (uint32_t)width;
    spec->admit_after = (uint32_t)admit_after;
    if (r->values[OPT_INIT] && parse_initializer(r->values[OPT_INIT], &spec->initializer) < 0)
        return fail_option(OPT_INIT);
    if (r->values[OPT_PADDING_KEY] && parse_key(r->values[OPT_PADDING_KEY], &spec->padding_key) < 0)
        return fail_option(OPT_PADDING_KEY);
    spec->has_padding_key |= r->values[OPT_PADDING_KEY] != NULL;
    return 0;
}

json_t *table_to_json(const psd_table_info *table)
{
    const psd_table_spec *spec = &table->spec;
    json_t *settings = json_object();
    for (const psd_setting *s = psd_settings; s < psd_settings + psd_setting_count; s++) {
        if (uses(&spec->optimizer, s) &&
            json_object_set_new(settings, s->name,
                                json_real(*psd_setting_in(&spec->optimizer, s)))) {
            json_decref(settings);
            return NULL;
        }
    }
    return json_pack("{s:s, s:i, s:i, s:s, s:o, s:{s:s, s:o, s:o}, s:o, s:o, s:i, s:I}", "name",
                     table->name, "width", spec->width, "state_width", psd_state_width(spec),
                     "optimizer", psd_optimizer_name(spec->optimizer.kind), "settings", settings,
                     "initializer", "kind", psd_initializer_name(spec->initializer.kind), "a",
                     json_float(spec->initializer.a), "b", json_float(spec->initializer.b), "seed",
                     json_key(spec->seed), "padding_key",
                     spec->has_padding_key ? json_key(spec->padding_key) : json_null(),
                     "admit_after", spec->admit_after, "rows", (json_int_t)table->rows);
}

int spec_from_json(json_t *table, psd_table_spec *spec)
{
    json_int_t width;
    json_int_t admit_after;
    const char *optimizer;
    const char *initializer;
    const char *seed;
    double a;
    double b;
    json_t *settings;
    json_t *padding;
    json_error_t error;
    if (json_unpack_ex(table, &error, 0, "{s:I, s:s, s:o, s:{s:s, s:F, s:F}, s:s, s:o, s:I}",
                       "width", &width, "optimizer", &optimizer, "settings", &settings,
                       "initializer", "kind", &initializer, "a", &a, "b", &b, "seed", &seed,
                       "padding_key", &padding, "admit_after", &admit_after))
        return psd_fail(PSD_ECORRUPT, "%s", error.text);
    psd_optimizer_kind kind;
    PSD_TRY(optimizer_named(optimizer, &kind));
    *spec = spec_default(kind);
    spec->width = (uint32_t)PSD_MIN((uint64_t)width, UINT32_MAX);
    spec->admit_after = (uint32_t)PSD_MIN((uint64_t)admit_after, UINT32_MAX);
    spec->initializer = (psd_initializer){.a = (float)a, .b = (float)b};
    PSD_TRY(initializer_named(initializer, &spec->initializer.kind));
    PSD_TRY(parse_key(seed, &spec->seed));
    spec->has_padding_key = !json_is_null(padding);
    if (spec->has_padding_key)
        PSD_TRY(parse_key(json_is_string(padding) ? json_string_value(padding) : "",
                          &spec->padding_key));
    const char *name;
    json_t *value;
    json_object_foreach(settings, name, value)
    {
        if (!json_is_number(value))
            return psd_fail(PSD_ECORRUPT, "the setting %.40s is not a number", name);
        PSD_TRY(set_named(&spec->optimizer, name, json_number_value(value)));
    }
    return psd_spec_check(spec);
}

int add_history(json_t *object, psd_table *table)
{
    uint64_t constants[PSD_MAX_SLOTS];
    size_t count;
    PSD_TRY(psd_admin_slot_constants(table, constants, &count));
    PSD_TRY(report_set(object, "pushes", json_integer((json_int_t)psd_table_pushes(table))));
    json_t *list = json_array();
    PSD_TRY(report_set(object, "slot_constants", list));
    for (size_t i = 0; i < count; i++)
        PSD_TRY(report_add(list, json_key(constants[i])));
    return 0;
}

int set_slot_constants(psd_table *table, const json_t *list)
{
    uint64_t constants[PSD_MAX_SLOTS];
    size_t count = json_array_size(list);
    for (size_t i = 0; i < count; i++) {
        const char *text = json_string_value(json_array_get(list, i));
        if (i == PSD_MAX_SLOTS || !text || parse_key(text, &constants[i]) < 0)
            return psd_fail(PSD_ECORRUPT, "the manifest's slot_constants are damaged");
    }
    return count ? psd_admin_set_slot_constants(table, constants, count) : 0;
}
