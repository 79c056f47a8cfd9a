#include "options.h"

#include <argp.h>
#include <ctype.h>
#include <float.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAX_WIDTH 1024

enum {
    JOB = 256,
    TRAIN,
    TEST,
    HOLDOUT,
    FORMAT,
    LABEL,
    IGNORE,
    MODEL,
    WIDTH,
    RATE,
    EPOCHS,
    BATCH,
    SEED,
    DEVICE,
    DEVICE_CACHE,
    HOST_CACHE,
    LOOKAHEAD,
    WORKERS,
    DEVICES,
    MODE,
    STALENESS,
    CHECKPOINT_EVERY,
    RESUME,
    WARM_START,
    JSON,
};

const char *const model_names[] = {[MODEL_LR] = "lr", [MODEL_FM] = "fm", [MODEL_CTR] = "ctr", NULL};
static const char *const mode_names[] = {"exclusive", "shared", "direct", "synchronous", NULL};
static const psd_mode modes[] = {PSD_MODE_EXCLUSIVE, PSD_MODE_SHARED, PSD_MODE_DIRECT,
                                 PSD_MODE_SYNCHRONOUS};

static const struct argp_option table[] = {
    {0, 0, 0, 0, "Servers:", 1},
    {"servers", 's', "SERVERS", 0,
     "unix:PATH or HOST:PORT, separated by commas; or local:DIR (default: $PSD_SERVERS, "
     "else " PSD_DEFAULT_SERVERS ")",
     0},
    {"job", JOB, "NAME", 0, "The job that holds the tables (default: default)", 0},
    {0, 0, 0, 0, "Data, plain or gzipped:", 2},
    {"train", TRAIN, "FILE", 0, "Examples to train on; - is standard input", 0},
    {"test", TEST, "FILE", 0,
     "Examples to evaluate after each pass; alone, evaluates the saved model", 0},
    {"holdout", HOLDOUT, "N", 0, "Evaluate every Nth training example instead of training on it",
     0},
    {"format", FORMAT, "FORMAT", 0, "csv, criteo or slots (default: csv)", 0},
    {"label", LABEL, "NAME", 0,
     "The label's column or slot (default: label or click, else the first column)", 0},
    {"ignore", IGNORE, "NAMES", 0, "Columns or slots to leave out, separated by commas", 0},
    {0, 0, 0, 0, "Model:", 3},
    {"model", MODEL, "MODEL", 0,
     "lr (logistic regression), fm (factorisation machine) or ctr (fm on CTR rows) (default: fm)",
     0},
    {"width", WIDTH, "N", 0, "Floats in each vector of fm and ctr (default: 8)", 0},
    {"rate", RATE, "R", 0, "Learning rate (default: 0.05)", 0},
    {"epochs", EPOCHS, "N", 0, "Passes over the training file (default: 1)", 0},
    {"batch", BATCH, "N", 0, "Examples in a step (default: 256)", 0},
    {"seed", SEED, "N", 0, "Seed of the vectors' initial values (default: 0)", 0},
    {0, 0, 0, 0, "Device and caches; sizes take K, M and G:", 4},
    {"device", DEVICE, "DEVICE", 0,
     "cpu, cuda:N or auto, unless --devices is given (default: auto)", 0},
    {"device-cache", DEVICE_CACHE, "BYTES", 0,
     "Budget on the device (default: from its free memory)", 0},
    {"host-cache", HOST_CACHE, "BYTES", 0, "Budget on the host (default: from its memory)", 0},
    {"lookahead", LOOKAHEAD, "N", 0, "Batches to prefetch (default: 2)", 0},
    {0, 0, 0, 0, "Several trainers:", 5},
    {"workers", WORKERS, "N", 0, "Trainers that divide the batches among them (default: 1)", 0},
    {"devices", DEVICES, "GPUS", 0,
     "A GPU for each of the first workers, such as 0,1; the rest use the CPU", 0},
    {"mode", MODE, "MODE", 0,
     "exclusive, shared, direct or synchronous (default: exclusive for one worker, else "
     "synchronous)",
     0},
    {"staleness", STALENESS, "STEPS", 0, "How old a shared worker's rows may get (default: 2)", 0},
    {0, 0, 0, 0, "Checkpoints:", 6},
    {"checkpoint-every", CHECKPOINT_EVERY, "STEPS", 0,
     "Save this often (default: every 10 minutes, and at the end)", 0},
    {"resume", RESUME, 0, 0, "Go on from the job's last checkpoint, if it has one", 0},
    {"warm-start", WARM_START, 0, 0,
     "Keep the job's rows, and start at the top of the training file", 0},
    {0, 0, 0, 0, "Output:", 7},
    {"json", JSON, 0, 0, "Print the results and the caches' statistics as one JSON object", 0},
    {0},
};

static const char *name_of(int key)
{
    const struct argp_option *option = table;
    while (option->key != key)
        option++;
    return option->name;
}

static span whole(const char *text)
{
    return (span){text, strlen(text)};
}

static uint64_t integer(struct argp_state *state, int key, const char *text, uint64_t min,
                        uint64_t max)
{
    uint64_t value = 0;
    if (!read_unsigned(whole(text), &value) || value < min || value > max)
        argp_error(state, "--%s is \"%s\" and must be a whole number from %" PRIu64 " to %" PRIu64,
                   name_of(key), text, min, max);
    return value;
}

static uint64_t bytes(struct argp_state *state, int key, const char *text)
{
    static const char units[] = "KMGT";
    char *rest;
    double value = strtod(text, &rest);
    rest += strspn(rest, " ");
    const char *unit = *rest ? strchr(units, toupper((unsigned char)*rest)) : NULL;
    if (unit) {
        value *= (double)(UINT64_C(1) << 10 * (unit - units + 1));
        rest += strcasecmp(rest + 1, "iB") ? 1 : 2;
    }
    if ((*rest && strcasecmp(rest, "B")) || !(value >= 1 && value < 0x1p63))
        argp_error(state, "--%s is \"%s\" and must be a size such as 65536, 512K, 64M or 1.5G",
                   name_of(key), text);
    return (uint64_t)value;
}

static int choice(struct argp_state *state, int key, const char *text, const char *const *names)
{
    char list[128];
    char *end = list;
    for (int i = 0; names[i]; i++) {
        if (!strcasecmp(text, names[i]))
            return i;
        end = stpcpy(stpcpy(end, !i ? "" : names[i + 1] ? ", " : " or "), names[i]);
    }
    argp_error(state, "--%s is \"%s\" and must be %s", name_of(key), text, list);
    return 0;
}

static void add_gpus(struct argp_state *state, options *o, char *list)
{
    for (char *rest, *gpu = strtok_r(list, ", ", &rest); gpu; gpu = strtok_r(NULL, ", ", &rest)) {
        if (o->gpu_count == MAX_WORKERS)
            argp_error(state, "--devices takes at most %d GPUs", MAX_WORKERS);
        gpu += strncasecmp(gpu, "cuda:", 5) ? 0 : 5;
        o->gpus[o->gpu_count++] = (uint32_t)integer(state, DEVICES, gpu, 0, 9999);
    }
}

/* Until here, the mode is read-only unless --mode was given. */
static void settle_workers(struct argp_state *state, options *o)
{
    psd_mode *mode = &o->client.mode;
    if (!o->train && (o->workers || *mode != PSD_MODE_READ_ONLY))
        argp_error(state, "--workers and --mode need --train");
    o->workers = o->workers ? o->workers : o->train && o->gpu_count ? o->gpu_count : 1;
    if (o->train && *mode == PSD_MODE_READ_ONLY)
        *mode = o->workers > 1 ? PSD_MODE_SYNCHRONOUS : PSD_MODE_EXCLUSIVE;
    if (*mode == PSD_MODE_EXCLUSIVE && o->workers > 1)
        argp_error(state, "--mode exclusive has one worker");
    if (o->client.staleness && *mode != PSD_MODE_SHARED)
        argp_error(state, "--staleness needs --mode shared");
    if (o->gpu_count > o->workers)
        argp_error(state, "--devices lists more GPUs than there are workers");
}

static void add_ignored(struct argp_state *state, format *f, char *names)
{
    for (char *rest, *name = strtok_r(names, ",", &rest); name; name = strtok_r(NULL, ",", &rest)) {
        if (f->ignored_count == MAX_IGNORED)
            argp_error(state, "--ignore takes at most %d names", MAX_IGNORED);
        f->ignored[f->ignored_count++] = name;
    }
}

static void finish(struct argp_state *state, options *o)
{
    if (!o->train && !o->test)
        argp_error(state, "name a file with --train or --test");
    if (!o->train && (o->epochs || o->holdout || o->checkpoint_every || o->resume || o->warm_start))
        argp_error(
            state,
            "--epochs, --holdout, --checkpoint-every, --resume and --warm-start need --train");
    if (o->test && o->holdout)
        argp_error(state, "give --test or --holdout, not both");
    if (o->resume && o->warm_start)
        argp_error(state, "give --resume or --warm-start, not both");
    if (o->model.kind == MODEL_LR && o->model.width)
        argp_error(state, "--model lr has no vectors, so it takes no --width");
    if (o->format.label && !name_id_of(o->format.label))
        argp_error(state, "--label is empty");
    o->model.width = o->model.width ? o->model.width : 8;
    o->epochs = o->epochs ? o->epochs : 1;
    o->client.warm_start = o->warm_start;
    settle_workers(state, o);
}

static error_t parse(int key, char *text, struct argp_state *state)
{
    options *o = state->input;
    switch (key) {
    case 's':
        o->client.servers = text;
        break;
    case JOB:
        o->client.job = text;
        break;
    case TRAIN:
        o->train = text;
        break;
    case TEST:
        o->test = text;
        break;
    case HOLDOUT:
        o->holdout = (uint32_t)integer(state, key, text, 2, UINT32_MAX);
        break;
    case FORMAT:
        o->format.kind = (format_kind)choice(state, key, text, format_names);
        break;
    case LABEL:
        o->format.label = text;
        break;
    case IGNORE:
        add_ignored(state, &o->format, text);
        break;
    case MODEL:
        o->model.kind = (model_kind)choice(state, key, text, model_names);
        break;
    case WIDTH:
        o->model.width = (uint32_t)integer(state, key, text, 1, MAX_WIDTH);
        break;
    case RATE:
        if (!read_number(whole(text), &o->model.rate) || o->model.rate < 0 ||
            o->model.rate > FLT_MAX)
            argp_error(state, "--rate is \"%s\" and must be a number such as 0.05", text);
        break;
    case EPOCHS:
        o->epochs = (uint32_t)integer(state, key, text, 1, 1000000);
        break;
    case BATCH:
        o->batch = (uint32_t)integer(state, key, text, 1, MAX_BATCH_EXAMPLES);
        break;
    case SEED:
        o->model.seed = integer(state, key, text, 0, UINT64_MAX);
        break;
    case DEVICE:
        o->client.device = text;
        break;
    case DEVICE_CACHE:
        o->client.device_cache_bytes = bytes(state, key, text);
        break;
    case HOST_CACHE:
        o->client.host_cache_bytes = bytes(state, key, text);
        break;
    case LOOKAHEAD:
        o->lookahead = (uint32_t)integer(state, key, text, 0, MAX_LOOKAHEAD);
        break;
    case WORKERS:
        o->workers = (uint32_t)integer(state, key, text, 1, MAX_WORKERS);
        break;
    case DEVICES:
        add_gpus(state, o, text);
        break;
    case MODE:
        o->client.mode = modes[choice(state, key, text, mode_names)];
        break;
    case STALENESS:
        o->client.staleness = (uint32_t)integer(state, key, text, 1, UINT32_MAX);
        break;
    case CHECKPOINT_EVERY:
        o->checkpoint_every = integer(state, key, text, 1, UINT64_MAX);
        break;
    case RESUME:
        o->resume = true;
        break;
    case WARM_START:
        o->warm_start = true;
        break;
    case JSON:
        o->json = true;
        break;
    case ARGP_KEY_END:
        finish(state, o);
        break;
    default:
        return ARGP_ERR_UNKNOWN;
    }
    return 0;
}

static void print_version(FILE *stream, struct argp_state *state)
{
    fprintf(stream, "%s %s\n", state->name, psd_version());
}

void options_parse(int argc, char **argv, options *out)
{
    static const struct argp parser = {
        .options = table,
        .parser = parse,
        .doc = "Trains a click model whose rows live on psd servers.\v"
               "Example: psd-train -s local:model --train train.csv --test test.csv"};
    *out = (options){.client = {.size = sizeof out->client, .mode = PSD_MODE_READ_ONLY},
                     .model = {.kind = MODEL_FM, .rate = 0.05},
                     .batch = 256,
                     .lookahead = 2};
    argp_err_exit_status = 2;
    argp_program_version_hook = print_version;
    argp_parse(&parser, argc, argv, 0, NULL, out);
}
