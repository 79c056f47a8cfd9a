#include "position.h"

#include <inttypes.h>
#include <string.h>

_Static_assert(sizeof(position) == 64, "the stored form has no padding");

static int check_saved(const position *saved, const position *now, const options *o, failure *why)
{
    if (saved->format != now->format)
        return fail(why, "cannot resume: the job was trained with another --format");
    if (saved->batch != now->batch)
        return fail(why, "cannot resume: the job was trained with --batch %u", saved->batch);
    if (saved->holdout != now->holdout)
        return fail(why, "cannot resume: the job was trained with another --holdout");
    if (saved->fields != now->fields)
        return fail(why, "cannot resume: the job was trained with another --label or --ignore");
    if (saved->epoch > o->epochs)
        return fail(why, "cannot resume: the job is in pass %u, but --epochs is %u", saved->epoch,
                    o->epochs);
    return 0;
}

static uint64_t fields_checksum(const format *f)
{
    uint64_t sum = f->label ? ~name_id_of(f->label) : 0;
    for (uint32_t i = 0; i < f->ignored_count; i++)
        sum += name_id_of(f->ignored[i]);
    return sum;
}

int position_find(psd_client *client, const options *o, uint64_t *step, position *at, failure *why)
{
    *at = (position){.magic = {'p', 's', 'd', 't', 'r', 'a', 'i', 'n'},
                     .version = POSITION_VERSION,
                     .model = o->model.kind,
                     .format = o->format.kind,
                     .batch = o->batch,
                     .holdout = o->holdout,
                     .epoch = 1,
                     .fields = fields_checksum(&o->format)};
    const void *state;
    size_t bytes;
    TRY(from_psd(psd_last_step(client, step, &state, &bytes), why));
    if (!*step || o->warm_start)
        return 0;
    if (o->train && !o->resume)
        return fail(
            why,
            "the job has been trained up to step %" PRIu64 " already; pass --resume to go on "
            "from there, --warm-start to train its rows from the top of the file, or another "
            "--job to start afresh",
            *step);
    position saved;
    if (bytes != sizeof saved || memcmp(state, at, offsetof(position, model)) != 0) {
        if (!o->train) /* rows from another program can still be evaluated */
            return 0;
        return fail(why,
                    "cannot resume: step %" PRIu64 " was not saved by this version of psd-train; "
                    "--warm-start keeps the rows",
                    *step);
    }
    memcpy(&saved, state, sizeof saved);
    if (saved.model != at->model) /* lr would use half of an fm without complaint */
        return fail(why, "the job was trained with --model %s",
                    saved.model <= MODEL_CTR ? model_names[saved.model] : "unknown");
    if (!o->train)
        return 0;
    TRY(check_saved(&saved, at, o, why));
    *at = saved;
    return 0;
}

int position_seek(const position *at, source *s, failure *why)
{
    TRY(source_restart(s, why));
    records skipped = {0};
    uint64_t examples = 0;
    int rc = 0;
    while (examples < at->examples && (rc = source_read(s, at->batch, &skipped, why)) == 0 &&
           skipped.lines.count)
        examples += skipped.lines.count;
    records_fini(&skipped);
    if (rc == 0 && s->checksum != at->checksum)
        return fail(why,
                    "cannot resume: the first %" PRIu64
                    " examples of %s are not those that the job "
                    "was trained on; --warm-start trains its rows on a new file",
                    at->examples, s->path);
    return rc;
}
