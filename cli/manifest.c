#include "cli/manifest.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/files.h"
#include "cli/spec.h"

#define MAX_MANIFEST_BYTES (128U << 20)

const file_format *const formats[] = {&text_format, &safetensors_format, &hugectr_format,
                                      &paddle_format, NULL};

int format_choose(const char *name, const char *path, const file_format **format)
{
    for (size_t i = 0; (*format = formats[i]); i++)
        if (name ? !strcasecmp(name, formats[i]->name)
                 : path && text_ends_with(path, formats[i]->suffix))
            return 0;
    if (name)
        return psd_fail(PSD_EINVAL,
                        "the format is text, safetensors, hugectr or paddle, not \"%.40s\"", name);
    char weights[PATH_MAX];
    *format = &text_format;
    if (path && !fnmatch("part-[0-9][0-9][0-9]-[0-9]*", basename(path), 0))
        *format = &paddle_format;
    if (path && path_format(weights, "%s/emb_vector", path) == 0 && !access(weights, F_OK))
        *format = &hugectr_format;
    return 0;
}

int file_options_from(const request *r, const file_format *format, file_options *options)
{
    const struct {
        option_id option;
        bool applies;
    } uses[] = {
        {OPT_STATE, format->state != STATE_NEVER},
        {OPT_TENSOR, format == &safetensors_format},
        {OPT_DECIMAL_COMMA, format == &text_format},
        {OPT_STEPS_PER_DAY, format == &paddle_format},
    };
    for (size_t i = 0; i < PSD_COUNT_OF(uses); i++)
        if (r->values[uses[i].option] && !uses[i].applies)
            return psd_fail(PSD_EINVAL, "--%s does not go with the %s format",
                            option_flag(uses[i].option), format->name);
    uint64_t steps_per_day = 0;
    PSD_TRY(option_quantity(r, OPT_STEPS_PER_DAY, PSD_UNIT_COUNT, 1, INT32_MAX, &steps_per_day));
    *options = (file_options){.tensor = r->values[OPT_TENSOR],
                              .decimal_comma = r->values[OPT_DECIMAL_COMMA],
                              .steps_per_day = (uint32_t)steps_per_day};
    return 0;
}

char *manifest_text(const json_t *manifest)
{
    /* 15 digits show 0.1 as it was typed, but only 17 are always exact. */
    char *text = json_dumps(manifest, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    json_t *read_back = text ? json_loads(text, 0, NULL) : NULL;
    if (!json_equal(manifest, read_back)) {
        free(text);
        text = json_dumps(manifest, JSON_INDENT(2) | JSON_REAL_PRECISION(17));
    }
    json_decref(read_back);
    return text;
}

int manifest_write(const json_t *manifest, const char *path)
{
    data_file file;
    PSD_TRY(file_create(path, 0, &file));
    char *text = manifest_text(manifest);
    int rc = text ? file_write(&file, text, strlen(text)) : psd_no_memory();
    if (rc == 0)
        rc = file_write(&file, "\n", 1);
    free(text);
    int closed = file_close(&file, rc == 0);
    return rc < 0 ? rc : closed;
}

static int read_text(const char *path, char **text)
{
    *text = NULL;
    if (access(path, F_OK) && (errno == ENOENT || errno == ENAMETOOLONG))
        return 0;
    data_file file;
    PSD_TRY(file_open(path, &file));
    int rc = psd_fail(PSD_ECORRUPT, "%s is too large for a manifest", path);
    if (file.bytes <= MAX_MANIFEST_BYTES)
        rc = (*text = calloc(1, file.bytes + 1)) ? file_read(&file, *text, file.bytes, 0)
                                                 : psd_no_memory();
    (void)file_close(&file, false);
    return rc;
}

static int parse(const char *path, const char *text, json_t **manifest)
{
    json_error_t error;
    json_int_t version;
    json_t *tables;
    const char *format;
    *manifest = json_loads(text, JSON_REJECT_DUPLICATES, &error);
    if (!*manifest || json_unpack_ex(*manifest, &error, 0, "{s:I}", "psd_manifest", &version))
        return psd_fail(PSD_ECORRUPT, "%s: the manifest is damaged: %s", path, error.text);
    if (version != MANIFEST_VERSION)
        return psd_fail(PSD_EMISMATCH, "%s: the manifest has version %lld, and this psctl reads %d",
                        path, version, MANIFEST_VERSION);
    if (json_unpack(*manifest, "{s:s, s:o}", "format", &format, "tables", &tables) ||
        !json_is_array(tables))
        return psd_fail(PSD_ECORRUPT, "%s: the manifest lacks its format or its tables", path);
    return 0;
}

int manifest_find(const char *path, const file_format *format, json_t **manifest)
{
    char real[PATH_MAX];
    char where[PATH_MAX];
    char *text = NULL;
    path = realpath(path, real) ? real : path;
    bool folder = path_is_folder(path);
    bool inside = format->counts_first && !folder;
    *manifest = NULL;
    PSD_TRY(path_format(where, "%s%s", path,
                        inside   ? ""
                        : folder ? "/" MANIFEST_IN_FOLDER
                                 : MANIFEST_SUFFIX));
    int rc = inside ? safetensors_metadata(where, &text) : read_text(where, &text);
    if (rc == 0 && text)
        rc = parse(where, text, manifest);
    free(text);
    if (rc < 0) {
        json_decref(*manifest);
        *manifest = NULL;
    }
    return rc;
}

int manifest_entry_parse(json_t *table, manifest_entry *entry)
{
    json_int_t counts[3];
    int state;
    int increment;
    json_error_t error;
    *entry = (manifest_entry){0};
    if (json_unpack_ex(table, &error, 0, "{s:s, s?s, s:b, s:b, s:I, s:I, s:I, s?s, s?o}", "name",
                       &entry->name, "file", &entry->file, "state", &state, "increment", &increment,
                       "rows", &counts[0], "deleted", &counts[1], "pushes", &counts[2], "digest",
                       &entry->digest, "slot_constants", &entry->slot_constants))
        return psd_fail(PSD_ECORRUPT, "the manifest is damaged: %s", error.text);
    entry->state = state;
    entry->increment = increment;
    entry->rows = (uint64_t)counts[0];
    entry->deleted = (uint64_t)counts[1];
    entry->pushes = (uint64_t)counts[2];
    if (entry->file && (strchr(entry->file, '/') || *entry->file == '.'))
        return psd_fail(PSD_ECORRUPT, "the manifest names a file outside its folder");
    int rc = spec_from_json(table, &entry->spec);
    return rc < 0 ? psd_fail(rc, "the manifest is damaged: %s", psd_last_error()) : 0;
}
