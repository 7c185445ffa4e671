// Stores each text and stack frame once, in a fixed amount of memory. An id is an offset in words.
#include <stdlib.h>
#include <string.h>

#include "recorder.h"

static uint64_t *words;
static size_t capacity, used;
static Table ids;  // by hash
static size_t most_ids;
static bool is_full;

bool arena_open(size_t bytes) {
  // The words get 2/5 and the table 2/5. The rest is for the old table, while it grows.
  capacity = bytes * 2 / 5 / sizeof *words;
  most_ids = capacity / 4;
  used = 1;
  is_full = false;
  return (words = calloc(capacity, sizeof *words));
}

void arena_close(void) {
  free(words);
  words = NULL;
  used = 0;
  table_clear(&ids);
}

bool arena_is_full(void) { return is_full; }

bool arena_has(Id id) { return id && id < used; }

const void *interned(Id id) { return &words[id]; }

Id recall(uint64_t hash) { return table_get(&ids, hash | 1); }

void remember(uint64_t hash, Id id) {
  if (ids.count >= most_ids || !table_set(&ids, hash | 1, id)) is_full = true;
}

// What is stored is followed by a 0, so that a text is a C string.
Id intern(const void *data, size_t size) {
  uint64_t hash = size, word = 0;
  size_t at = 0;
  for (; at + sizeof word <= size; at += sizeof word) {
    memcpy(&word, (const char *)data + at, sizeof word);
    hash = mix(hash, word);
  }
  for (word = 0; at < size; at++) word = word << 8 | ((const uint8_t *)data)[at];
  hash = mix(hash, word);
  Id id = recall(hash);
  if (id) return id;

  size_t needed = size / sizeof word + 1;
  is_full |= used + needed > capacity;
  if (is_full) return 0;
  id = used;
  used += needed;
  memcpy(&words[id], data, size);
  remember(hash, id);
  return id;
}
