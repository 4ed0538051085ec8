// A controller in freestanding C. It forces "Pick:" and forks. One fork may then write three
// tokens of digits, the other three of lower-case letters. Each ends with "." and appends the
// name of its alphabet to the variable `done`. Build it with build.sh.

typedef unsigned char u8;
typedef unsigned int u32;

#define HOST(name) __attribute__((import_module("env"), import_name("aici_host_" #name))) name
#define EXPORT(name) __attribute__((export_name(#name))) name

u32 HOST(read_blob)(u32 blob, void *destination, u32 size);
u32 HOST(process_arg)(void);
u32 HOST(token_trie)(void);
u32 HOST(tokenize)(const char *text, u32 size);
u32 HOST(storage_cmd)(const char *json, u32 size);
u32 HOST(return_logit_bias)(const u32 *mask);
void HOST(return_process_result)(const char *json, u32 size);
u32 HOST(self_seq_id)(void);

enum { PAGE = 65536, SAMPLES = 3 };

struct trie_header {
  u32 magic, header_size, nodes_size, spans_size, data_size, vocab_size, eos;
};

static const struct trie_header *trie;
static u32 *mask;
static u32 step;
static char json[1024];
static u32 json_size;

// Zeroed memory that is never given back.
static void *allocate(u32 size) {
  long page = __builtin_wasm_memory_grow(0, size / PAGE + 1);
  if (page < 0) __builtin_trap();
  return (void *)(page * PAGE);
}

static void *read_all(u32 blob, u32 *size) {
  *size = read_blob(blob, 0, 0);
  void *data = allocate(*size);
  read_blob(blob, data, *size);
  return data;
}

static void put(const char *text) {
  while (*text) json[json_size++] = *text++;
}

static void put_number(u32 number) {
  if (number > 9) put_number(number / 10);
  json[json_size++] = '0' + number % 10;
}

static void put_splice(const char *text, u32 size) {
  u32 tokens[16];
  u32 count = read_blob(tokenize(text, size), tokens, sizeof tokens) / sizeof *tokens;
  put("{\"sample_mask\":null,\"splices\":[{\"when_sampled\":[],\"backtrack\":0,\"ff_tokens\":[");
  for (u32 i = 0; i < count; i++) {
    if (i) put(",");
    put_number(tokens[i]);
  }
  put("]}]}");
}

// Allow the tokens whose bytes all lie in low..high. Any other byte rules out its whole subtree.
static void put_mask(u8 low, u8 high) {
  const u32 *nodes = (const u32 *)(trie + 1);
  for (u32 i = 1; i < trie->nodes_size / 8;) {
    u8 byte = nodes[2 * i];
    u32 token = nodes[2 * i] >> 8;
    if (byte < low || byte > high) {
      i += nodes[2 * i + 1] >> 8;
      continue;
    }
    if (token != 0xffffff) mask[token / 32] |= 1u << token % 32;
    i++;
  }
  put("{\"splices\":[],\"sample_mask\":");
  put_number(return_logit_bias(mask));
  put("}");
}

static void append_to_done(const char *hex) {
  json_size = 0;
  put("{\"WriteVar\":{\"name\":\"done\",\"op\":\"Append\",\"when_version_is\":null,\"value\":\"");
  put(hex);
  put("\"}}");
  storage_cmd(json, json_size);
}

void EXPORT(aici_init)(void) {}

u32 EXPORT(aici_create)(void) {
  u32 size;
  trie = read_all(token_trie(), &size);
  mask = allocate(trie->vocab_size / 8 + 4);
  return 0;
}

// The argument and the result have one shape, so echoing it keeps the prompt.
void EXPORT(aici_init_prompt)(u32 handle) {
  u32 size;
  const char *prompt = read_all(process_arg(), &size);
  return_process_result(prompt, size);
}

void EXPORT(aici_mid_process)(u32 handle) {
  int digits = self_seq_id() == 0;
  if (step == SAMPLES + 2) append_to_done(digits ? "302d39" : "612d7a");  // "0-9", "a-z"

  json_size = 0;
  put("{\"branches\":[");
  if (step == 0) {
    put_splice("Pick:", 5);
    put(",");
    put_splice("Pick:", 5);
  } else if (step <= SAMPLES) {
    put_mask(digits ? '0' : 'a', digits ? '9' : 'z');
  } else if (step == SAMPLES + 1) {
    put_splice(".", 1);
  }  // No branch at all ends the sequence.
  put("]}");
  return_process_result(json, json_size);
  step++;
}
