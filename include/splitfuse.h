// The C API. It has the concepts and names of the C++ headers in splitfuse/, which give the shapes
// and the meaning of every array and option. docs/c-api.md explains the conventions.

#ifndef SPLITFUSE_H
#define SPLITFUSE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// ---- Errors ----

/// A call that fails writes none of its results.
typedef enum splitfuse_status {
  SPLITFUSE_OK = 0,
  SPLITFUSE_ERROR = 1,         ///< Bad input.
  SPLITFUSE_TYPE_ERROR = 2,    ///< An array whose element type is not allowed in its place.
  SPLITFUSE_OUT_OF_PAGES = 3,  ///< A step needs more pages, or state rows, than are free.
  SPLITFUSE_OUT_OF_MEMORY = 4,
  SPLITFUSE_COMMUNICATION_ERROR = 5,  ///< The communicator cannot be used again.
  SPLITFUSE_INTERNAL_ERROR = 6,
  SPLITFUSE_SYSTEM_ERROR = 7,  ///< The system refused, as with a missing file. `errno` says why.
} splitfuse_status;

/// The message of this thread's last failed call, good until its next one fails. Never null.
const char* splitfuse_last_error(void);

// ---- Arrays and optional numbers ----

typedef int32_t splitfuse_dtype;
enum {
  SPLITFUSE_FLOAT32 = 0,
  SPLITFUSE_BFLOAT16 = 1,
  SPLITFUSE_FLOAT16 = 2,
  SPLITFUSE_INT8 = 3,
  SPLITFUSE_BOOL = 4,
  SPLITFUSE_INT32 = 5,
  SPLITFUSE_INT64 = 6,
};

#define SPLITFUSE_MAX_RANK 4

/// A strided array in the caller's memory. Strides count elements. Only outputs are written.
/// A view of all zeros, like a null pointer to a view, stands for an array that is not given.
typedef struct splitfuse_view {
  void* data;
  splitfuse_dtype dtype;
  int32_t rank;
  int64_t shape[SPLITFUSE_MAX_RANK];
  int64_t strides[SPLITFUSE_MAX_RANK];
} splitfuse_view;

/// A row-major view. A bad rank or shape gives a view that every call refuses.
splitfuse_view splitfuse_dense_view(const void* data, splitfuse_dtype dtype, int32_t rank,
                                    const int64_t* shape);

#ifndef __cplusplus
/// The same with the sizes as arguments: SPLITFUSE_VIEW(q, SPLITFUSE_FLOAT32, tokens, heads, dim).
#define SPLITFUSE_VIEW(data, dtype, ...)                                                           \
  splitfuse_dense_view(data, dtype, (int32_t)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), \
                       (int64_t[]){__VA_ARGS__})
#endif

/// Numbers that may be left out. A value other than 0 without `is_set` is refused.
typedef struct splitfuse_optional_int {
  int64_t value;
  bool is_set;
} splitfuse_optional_int;

typedef struct splitfuse_optional_float {
  float value;
  bool is_set;
} splitfuse_optional_float;

/// Initialises either: `.window_size = SPLITFUSE_SOME(4096)`.
#define SPLITFUSE_SOME(value) \
  { (value), true }

// A struct that begins with `struct_size` may gain fields at its end. Set that field to the
// struct's sizeof, and zero what you do not use: zero is every field's default. A null pointer to
// options means all the defaults.

// ---- Runtime ----

/// "major.minor.patch". Like every name that the library returns, it stays valid.
const char* splitfuse_version(void);

splitfuse_status splitfuse_set_num_threads(int count);
int splitfuse_num_threads(void);

typedef void (*splitfuse_task)(void* task_context, int index);
/// Calls task(task_context, i) for each i below `count`, on any threads and in any order, and
/// returns when all have. The calls never wait for each other.
typedef void (*splitfuse_parallel_for)(void* context, int count, splitfuse_task task,
                                       void* task_context);
/// Runs on the host's threads from now on; null undoes that. No other call may be running.
splitfuse_status splitfuse_set_parallel_for(splitfuse_parallel_for parallel_for, void* context);

/// Like every function that returns a list, it writes the first `capacity` entries and sets `count`
/// to the length of the whole list. With a capacity of 0 the list may be null.
splitfuse_status splitfuse_supported_isas(const char** names, int64_t capacity, int64_t* count);
splitfuse_status splitfuse_isa(const char** name);
splitfuse_status splitfuse_set_isa(const char* name);

typedef struct splitfuse_slow_path {
  const char* reason;
  int64_t calls;
} splitfuse_slow_path;

typedef struct splitfuse_kernel_stats {
  size_t struct_size;
  const char* kernel;
  int64_t calls;
  int64_t tokens;
  int64_t bytes_read;
  double seconds;
  const splitfuse_slow_path* slow_paths;
  int64_t num_slow_paths;
} splitfuse_kernel_stats;

/// Calls `visit` for each kernel that has run. What it is shown lasts only until it returns.
splitfuse_status splitfuse_stats(void (*visit)(void* context, const splitfuse_kernel_stats* stats),
                                 void* context);
void splitfuse_reset_stats(void);

// ---- Caches ----

typedef struct splitfuse_kv_cache splitfuse_kv_cache;

typedef int32_t splitfuse_layout;
enum {
  SPLITFUSE_HND = 0,  ///< [pages, heads, page_size, dim]
  SPLITFUSE_NHD = 1,  ///< [pages, page_size, heads, dim]
};

typedef struct splitfuse_cache_geometry {
  int64_t num_pages;
  int64_t page_size;
  int64_t num_kv_heads;
  int64_t head_dim;
  int64_t value_dim;
  bool packed;
} splitfuse_cache_geometry;

typedef struct splitfuse_quantization {
  splitfuse_view scale;
  splitfuse_view offset;
} splitfuse_quantization;

typedef struct splitfuse_cache_options {
  size_t struct_size;
  int64_t value_dim;
  bool values_in_keys;
  splitfuse_quantization key_quantization;
  splitfuse_quantization value_quantization;
  const char* value_dtype;  ///< Null means that of the keys.
  bool rotate;
  splitfuse_view key_center;
  bool sketch;
} splitfuse_cache_options;

typedef struct splitfuse_wrap_options {
  size_t struct_size;
  splitfuse_layout layout;
  bool read_only;
  splitfuse_view key_rope;
  splitfuse_quantization key_quantization;
  splitfuse_quantization value_quantization;
  /// Names of formats. For one that is no dtype the array is int8, with a row's bytes on its last
  /// axis. `value_dtype` defaults to `dtype`; without either, each array has its own type.
  const char* dtype;
  const char* value_dtype;
  bool rotate;
  splitfuse_view key_center;
  splitfuse_view sketch;
} splitfuse_wrap_options;

/// `dtype` is a name, such as "bfloat16" or "q8_0".
splitfuse_status splitfuse_kv_cache_create(int64_t num_pages, int64_t page_size,
                                           int64_t num_kv_heads, int64_t head_dim,
                                           const char* dtype,
                                           const splitfuse_cache_options* options,
                                           splitfuse_kv_cache** cache);
/// The arrays must outlive the cache.
splitfuse_status splitfuse_kv_cache_wrap(const splitfuse_view* keys, const splitfuse_view* values,
                                         const splitfuse_wrap_options* options,
                                         splitfuse_kv_cache** cache);
/// Like every `destroy`, it accepts null.
void splitfuse_kv_cache_destroy(splitfuse_kv_cache* cache);

splitfuse_status splitfuse_kv_cache_write(splitfuse_kv_cache* cache, const splitfuse_view* k,
                                          const splitfuse_view* v, const splitfuse_view* slots,
                                          const splitfuse_view* k_rope);
splitfuse_status splitfuse_kv_cache_read(const splitfuse_kv_cache* cache,
                                         const splitfuse_view* slots, const splitfuse_view* k,
                                         const splitfuse_view* v);
splitfuse_status splitfuse_kv_cache_copy_pages(splitfuse_kv_cache* cache,
                                               const splitfuse_view* sources,
                                               const splitfuse_view* targets);
splitfuse_status splitfuse_kv_cache_copy_slots(splitfuse_kv_cache* cache,
                                               const splitfuse_view* sources,
                                               const splitfuse_view* targets);

/// A null `pages` means all.
splitfuse_status splitfuse_kv_cache_save(const splitfuse_kv_cache* cache, const char* path,
                                         const splitfuse_view* pages);
splitfuse_status splitfuse_kv_cache_load(const char* path, splitfuse_kv_cache** cache);

splitfuse_status splitfuse_kv_cache_geometry(const splitfuse_kv_cache* cache,
                                             splitfuse_cache_geometry* geometry);
splitfuse_status splitfuse_kv_cache_key_format(const splitfuse_kv_cache* cache, const char** name);
splitfuse_status splitfuse_kv_cache_value_format(const splitfuse_kv_cache* cache,
                                                 const char** name);
splitfuse_status splitfuse_kv_cache_is_rotated(const splitfuse_kv_cache* cache, bool* is_rotated);
splitfuse_status splitfuse_kv_cache_has_sketch(const splitfuse_kv_cache* cache, bool* has_sketch);
/// Null without one, and else [kv_heads, head_dim] numbers that last as long as the cache.
splitfuse_status splitfuse_kv_cache_key_center(const splitfuse_kv_cache* cache,
                                               const float** center);
splitfuse_status splitfuse_kv_cache_num_bytes(const splitfuse_kv_cache* cache, int64_t* num_bytes);

// ---- Batches, plans and attention ----

/// All zeros means every key, as does {0, 1, 1}.
typedef struct splitfuse_shard {
  int64_t index;
  int64_t count;
  int64_t interleave;
} splitfuse_shard;

splitfuse_status splitfuse_shard_owner(const splitfuse_shard* shard, int64_t position,
                                       int64_t* owner);
splitfuse_status splitfuse_shard_local_length(const splitfuse_shard* shard, int64_t length,
                                              int64_t* local_length);
splitfuse_status splitfuse_shard_position(const splitfuse_shard* shard, int64_t local_index,
                                          int64_t* position);

typedef struct splitfuse_batch {
  size_t struct_size;
  splitfuse_view q_lens;
  splitfuse_view kv_lens;
  splitfuse_view page_table;
  splitfuse_view q_starts;
  splitfuse_view kv_offsets;
  splitfuse_view parents;
  splitfuse_shard shard;
} splitfuse_batch;

/// The plan options of these names, for an update.
typedef struct splitfuse_causal {
  bool non_causal;
  splitfuse_view causal_per_request;
} splitfuse_causal;

typedef struct splitfuse_plan_options {
  size_t struct_size;
  bool non_causal;  ///< No request is causal.
  bool separate_new_kv;
  bool share_prefixes;
  splitfuse_view causal_per_request;  ///< [requests], instead of `non_causal`.
  /// Give the window's size, or its sides.
  splitfuse_optional_int window_size;
  splitfuse_optional_int window_left;
  splitfuse_optional_int window_right;
  splitfuse_optional_int max_requests;
  splitfuse_optional_int max_tokens;
  splitfuse_optional_int max_kv_len;
} splitfuse_plan_options;

typedef struct splitfuse_run_options {
  size_t struct_size;
  splitfuse_optional_float scale;
  splitfuse_optional_float softcap;
  splitfuse_view alibi_slopes;
  splitfuse_view sink_keys;
  splitfuse_view sink_values;
  splitfuse_view sink_logits;
  splitfuse_view mask;
  splitfuse_view bias;
  splitfuse_view q_rope;
  splitfuse_view new_keys;
  splitfuse_view new_values;
  splitfuse_view lse;
  splitfuse_view bias_scales;
  splitfuse_view selected;
  splitfuse_optional_int selected_block;
  float skip_mass;
  const char* products;  ///< "exact" or "int8". Null means exact.
} splitfuse_run_options;

typedef struct splitfuse_plan splitfuse_plan;

splitfuse_status splitfuse_plan_create(const splitfuse_batch* batch,
                                       const splitfuse_cache_geometry* geometry,
                                       int64_t num_q_heads, const splitfuse_plan_options* options,
                                       splitfuse_plan** plan);
void splitfuse_plan_destroy(splitfuse_plan* plan);

/// A null `causal` keeps the plan's setting.
splitfuse_status splitfuse_plan_update(splitfuse_plan* plan, const splitfuse_batch* batch,
                                       const splitfuse_causal* causal);
splitfuse_status splitfuse_plan_run(splitfuse_plan* plan, const splitfuse_view* q,
                                    const splitfuse_kv_cache* cache, const splitfuse_view* out,
                                    const splitfuse_run_options* options);
/// All the checks of `run`, without running.
splitfuse_status splitfuse_plan_check(const splitfuse_plan* plan, const splitfuse_view* q,
                                      const splitfuse_kv_cache* cache, const splitfuse_view* out,
                                      const splitfuse_run_options* options);

splitfuse_status splitfuse_plan_num_requests(const splitfuse_plan* plan, int64_t* count);
splitfuse_status splitfuse_plan_num_tokens(const splitfuse_plan* plan, int64_t* count);
splitfuse_status splitfuse_plan_work_costs(const splitfuse_plan* plan, int64_t* costs,
                                           int64_t capacity, int64_t* count);

/// Plans and runs in one call.
splitfuse_status splitfuse_attention(const splitfuse_view* q, const splitfuse_kv_cache* cache,
                                     const splitfuse_batch* batch, const splitfuse_view* out,
                                     const splitfuse_plan_options* plan_options,
                                     const splitfuse_run_options* run_options);

/// `outs` and `lses` each point to `num_parts` views.
splitfuse_status splitfuse_merge(const splitfuse_view* outs, const splitfuse_view* lses,
                                 int64_t num_parts, const splitfuse_view* out,
                                 const splitfuse_view* lse);

// ---- The indexer ----

/// `non_causal`, `causal_per_request` and the window are those of the plan options.
typedef struct splitfuse_select_options {
  size_t struct_size;
  bool non_causal;
  splitfuse_view causal_per_request;
  splitfuse_optional_int window_size;
  splitfuse_optional_int window_left;
  splitfuse_optional_int window_right;
  splitfuse_view scores;
} splitfuse_select_options;

splitfuse_status splitfuse_select_keys(const splitfuse_view* q, const splitfuse_kv_cache* cache,
                                       const splitfuse_batch* batch, const splitfuse_view* weights,
                                       const splitfuse_view* out,
                                       const splitfuse_select_options* options);

// ---- Steps ----

/// Owns the arrays of a step. It starts empty, and each `splitfuse_sequences_extend` refills it.
typedef struct splitfuse_step splitfuse_step;

/// What a step holds besides its batch.
typedef struct splitfuse_step_arrays {
  size_t struct_size;
  splitfuse_view positions;
  splitfuse_view slots;
  splitfuse_view page_copy_sources;
  splitfuse_view page_copy_targets;
  /// Not given where `conv_width` is 1.
  splitfuse_view state_reads;
  splitfuse_view state_writes;
} splitfuse_step_arrays;

splitfuse_status splitfuse_step_create(splitfuse_step** step);
void splitfuse_step_destroy(splitfuse_step* step);
/// Both fill a struct whose `struct_size` is set with views that are good until the step changes.
splitfuse_status splitfuse_step_get_batch(const splitfuse_step* step, splitfuse_batch* batch);
splitfuse_status splitfuse_step_get_arrays(const splitfuse_step* step,
                                           splitfuse_step_arrays* arrays);

/// Owns the result of `splitfuse_sequences_accept`, in the same way.
typedef struct splitfuse_slot_copies splitfuse_slot_copies;

typedef struct splitfuse_slot_copy_arrays {
  size_t struct_size;
  splitfuse_view sources;
  splitfuse_view targets;
  splitfuse_view source_shards;
  splitfuse_view target_shards;
} splitfuse_slot_copy_arrays;

splitfuse_status splitfuse_slot_copies_create(splitfuse_slot_copies** copies);
void splitfuse_slot_copies_destroy(splitfuse_slot_copies* copies);
splitfuse_status splitfuse_slot_copies_get_arrays(const splitfuse_slot_copies* copies,
                                                  splitfuse_slot_copy_arrays* arrays);

// ---- Sequences ----

typedef struct splitfuse_sequences splitfuse_sequences;

typedef struct splitfuse_sequences_options {
  size_t struct_size;
  splitfuse_optional_int window;
  int64_t max_rollback;
  splitfuse_shard shard;
  splitfuse_optional_int conv_width;
  int64_t num_state_rows;
  splitfuse_optional_int state_interval;
} splitfuse_sequences_options;

splitfuse_status splitfuse_sequences_create(int64_t num_pages, int64_t page_size,
                                            const splitfuse_sequences_options* options,
                                            splitfuse_sequences** sequences);
splitfuse_status splitfuse_sequences_copy(const splitfuse_sequences* sequences,
                                          splitfuse_sequences** copy);
void splitfuse_sequences_destroy(splitfuse_sequences* sequences);

splitfuse_status splitfuse_sequences_add(splitfuse_sequences* sequences,
                                         const splitfuse_view* prompt, int64_t* id);
/// A null `length` means all the tokens.
splitfuse_status splitfuse_sequences_fork(splitfuse_sequences* sequences, int64_t id,
                                          const int64_t* length, int64_t* new_id);
splitfuse_status splitfuse_sequences_truncate(splitfuse_sequences* sequences, int64_t id,
                                              int64_t length);
/// Ends one sequence.
splitfuse_status splitfuse_sequences_free(splitfuse_sequences* sequences, int64_t id);

splitfuse_status splitfuse_sequences_extend(splitfuse_sequences* sequences,
                                            const splitfuse_view* ids, const splitfuse_view* q_lens,
                                            const splitfuse_view* parents, splitfuse_step* step);
splitfuse_status splitfuse_sequences_fits(const splitfuse_sequences* sequences,
                                          const splitfuse_view* ids, const splitfuse_view* q_lens,
                                          const splitfuse_view* parents, bool* fits);
splitfuse_status splitfuse_sequences_accept(splitfuse_sequences* sequences,
                                            const splitfuse_view* ids,
                                            const splitfuse_view* last_tokens,
                                            splitfuse_slot_copies* copies);

splitfuse_status splitfuse_sequences_keep_prefix(splitfuse_sequences* sequences, int64_t id,
                                                 const splitfuse_view* tokens);
splitfuse_status splitfuse_sequences_find_prefix(const splitfuse_sequences* sequences,
                                                 const splitfuse_view* prompt, int64_t* length);
splitfuse_status splitfuse_sequences_drop_prefixes(splitfuse_sequences* sequences);
splitfuse_status splitfuse_sequences_grow(splitfuse_sequences* sequences, int64_t num_pages);

splitfuse_status splitfuse_sequences_contains(const splitfuse_sequences* sequences, int64_t id,
                                              bool* contains);
splitfuse_status splitfuse_sequences_length(const splitfuse_sequences* sequences, int64_t id,
                                            int64_t* length);
splitfuse_status splitfuse_sequences_resumable_length(const splitfuse_sequences* sequences,
                                                      int64_t id, int64_t length,
                                                      int64_t* resumable_length);
splitfuse_status splitfuse_sequences_num_held_pages(const splitfuse_sequences* sequences,
                                                    int64_t id, int64_t* count);
splitfuse_status splitfuse_sequences_num_sequences(const splitfuse_sequences* sequences,
                                                   int64_t* count);
splitfuse_status splitfuse_sequences_num_pages(const splitfuse_sequences* sequences,
                                               int64_t* count);
splitfuse_status splitfuse_sequences_page_size(const splitfuse_sequences* sequences,
                                               int64_t* page_size);
splitfuse_status splitfuse_sequences_num_free_pages(const splitfuse_sequences* sequences,
                                                    int64_t* count);
splitfuse_status splitfuse_sequences_num_free_state_rows(const splitfuse_sequences* sequences,
                                                         int64_t* count);

// ---- The convolution over tokens ----

typedef struct splitfuse_convolution_state {
  size_t struct_size;
  splitfuse_view rows;
  splitfuse_view reads;
  splitfuse_view writes;
} splitfuse_convolution_state;

typedef struct splitfuse_convolution_options {
  size_t struct_size;
  bool residual;
  bool zero_start;
} splitfuse_convolution_options;

splitfuse_status splitfuse_convolve(const splitfuse_view* x, const splitfuse_view* weight,
                                    const splitfuse_batch* batch,
                                    const splitfuse_convolution_state* state,
                                    const splitfuse_view* out,
                                    const splitfuse_convolution_options* options);
/// The same with the batch, reads and writes of a step.
splitfuse_status splitfuse_convolve_step(const splitfuse_view* x, const splitfuse_view* weight,
                                         const splitfuse_step* step,
                                         const splitfuse_view* state_rows,
                                         const splitfuse_view* out,
                                         const splitfuse_convolution_options* options);

// ---- Replay ----

typedef int32_t splitfuse_attention_state;
enum {
  SPLITFUSE_PREFILL_NO_CACHE = 0,
  SPLITFUSE_PREFILL_CACHE_HIT = 1,
  SPLITFUSE_DECODE_ONLY = 2,
  SPLITFUSE_CHUNKED_PREFILL = 3,
  SPLITFUSE_SPEC_DECODING = 4,
};

splitfuse_status splitfuse_get_attention_state(const splitfuse_batch* batch,
                                               const splitfuse_view* num_drafts,
                                               bool chunked_prefill,
                                               splitfuse_attention_state* state);
splitfuse_status splitfuse_decode_first_order(const splitfuse_batch* batch,
                                              int64_t decode_threshold, int64_t* requests,
                                              int64_t capacity, int64_t* count,
                                              int64_t* num_decodes);
splitfuse_status splitfuse_bucket_sizes(int64_t largest, int64_t* sizes, int64_t capacity,
                                        int64_t* count);
splitfuse_status splitfuse_bucket_for(int64_t count, const splitfuse_view* sizes,
                                      splitfuse_optional_int* size);
/// A null `num_requests` adds no requests.
splitfuse_status splitfuse_pad(splitfuse_step* step, int64_t num_tokens,
                               const int64_t* num_requests);

// ---- Ranks ----

/// How messages reach the other ranks. The functions return 0, or any other number for a failure.
typedef struct splitfuse_transport {
  size_t struct_size;
  void* context;
  /// Both return at once. A message is never empty and never goes to the rank itself. Those of one
  /// channel and peer must arrive in order, and both sides know their size.
  int (*start_send)(void* context, int channel, int peer, const void* message, size_t size);
  int (*start_receive)(void* context, int channel, int peer, void* message, size_t size);
  /// Returns when the channel's transfers are complete.
  int (*wait)(void* context, int channel);
  /// Optional: called as the communicator ends. It must stop any unfinished transfers, whose memory
  /// is freed when it returns.
  void (*close)(void* context);
} splitfuse_transport;

#define SPLITFUSE_NUM_CHANNELS 5

typedef struct splitfuse_communicator splitfuse_communicator;

splitfuse_status splitfuse_communicator_create(int rank, int size,
                                               const splitfuse_transport* transport,
                                               splitfuse_communicator** communicator);
/// The transport closes once the communicator and all its plans have been destroyed.
void splitfuse_communicator_destroy(splitfuse_communicator* communicator);
splitfuse_status splitfuse_communicator_refuse(splitfuse_communicator* communicator,
                                               const char* reason);
splitfuse_status splitfuse_communicator_bytes_sent(const splitfuse_communicator* communicator,
                                                   int64_t* num_bytes);
splitfuse_status splitfuse_communicator_num_calls(const splitfuse_communicator* communicator,
                                                  int64_t* count);

/// A field that is 0 has its default: `dcp` for `tp`, and 1 for the others.
typedef struct splitfuse_grid {
  size_t struct_size;
  int64_t pcp;
  int64_t dcp;
  int64_t tp;
  int64_t interleave;
} splitfuse_grid;

typedef struct splitfuse_head_range {
  int64_t begin;
  int64_t end;
} splitfuse_head_range;

splitfuse_status splitfuse_grid_num_ranks(const splitfuse_grid* grid, int64_t* count);
splitfuse_status splitfuse_grid_shard(const splitfuse_grid* grid, int64_t rank,
                                      splitfuse_shard* shard);
splitfuse_status splitfuse_grid_q_heads(const splitfuse_grid* grid, int64_t rank,
                                        int64_t num_q_heads, splitfuse_head_range* heads);
splitfuse_status splitfuse_grid_group_q_heads(const splitfuse_grid* grid, int64_t rank,
                                              int64_t num_q_heads, splitfuse_head_range* heads);
splitfuse_status splitfuse_grid_kv_heads(const splitfuse_grid* grid, int64_t rank,
                                         int64_t num_kv_heads, splitfuse_head_range* heads);

typedef int32_t splitfuse_context_route;
enum {
  SPLITFUSE_CHEAPEST = 0,
  SPLITFUSE_MOVE_QUERIES = 1,
  SPLITFUSE_MOVE_KEYS = 2,
};

typedef struct splitfuse_parallel_options {
  size_t struct_size;
  splitfuse_optional_int decode_threshold;
  splitfuse_context_route context_route;
} splitfuse_parallel_options;

typedef struct splitfuse_parallel_plan splitfuse_parallel_plan;

/// All ranks make the same calls, from `create` to `copy_slots`. Bad input on one fails on all.
splitfuse_status splitfuse_parallel_plan_create(
    splitfuse_communicator* communicator, const splitfuse_grid* grid, const splitfuse_batch* batch,
    const splitfuse_kv_cache* cache, int64_t num_q_heads,
    const splitfuse_plan_options* plan_options, const splitfuse_parallel_options* options,
    splitfuse_parallel_plan** plan);
splitfuse_status splitfuse_parallel_plan_update(splitfuse_parallel_plan* plan,
                                                const splitfuse_batch* batch,
                                                const splitfuse_causal* causal);
splitfuse_status splitfuse_parallel_plan_run(splitfuse_parallel_plan* plan, const splitfuse_view* q,
                                             const splitfuse_view* k, const splitfuse_view* v,
                                             splitfuse_kv_cache* cache, const splitfuse_view* out,
                                             const splitfuse_run_options* options);
splitfuse_status splitfuse_parallel_plan_gather(splitfuse_parallel_plan* plan,
                                                const splitfuse_view* x, const splitfuse_view* out,
                                                const splitfuse_view* tokens);
splitfuse_status splitfuse_parallel_plan_convolve(splitfuse_parallel_plan* plan,
                                                  const splitfuse_view* x,
                                                  const splitfuse_view* weight,
                                                  const splitfuse_convolution_state* state,
                                                  const splitfuse_view* out,
                                                  const splitfuse_convolution_options* options);
splitfuse_status splitfuse_parallel_plan_copy_slots(splitfuse_parallel_plan* plan,
                                                    splitfuse_kv_cache* cache,
                                                    const splitfuse_slot_copies* copies);
void splitfuse_parallel_plan_destroy(splitfuse_parallel_plan* plan);

/// The views are good until the next update.
typedef struct splitfuse_parallel_rows {
  size_t struct_size;
  int64_t num_rows;
  int64_t num_tokens;
  splitfuse_view row_tokens;
  splitfuse_view row_positions;
  splitfuse_view restore_order;
} splitfuse_parallel_rows;

splitfuse_status splitfuse_parallel_plan_get_rows(const splitfuse_parallel_plan* plan,
                                                  splitfuse_parallel_rows* rows);

#ifdef __cplusplus
}
#endif

#endif
