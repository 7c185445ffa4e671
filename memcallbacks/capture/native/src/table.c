// A hash table with open addressing, at most half full.
#include <stdlib.h>

#include "recorder.h"

static size_t home(const Table *table, uint64_t key) { return mix(0, key) & (table->capacity - 1); }

static Entry *find(const Table *table, uint64_t key) {
  size_t at = home(table, key);
  while (table->entries[at].key && table->entries[at].key != key) at = (at + 1) & (table->capacity - 1);
  return &table->entries[at];
}

uint64_t table_get(const Table *table, uint64_t key) { return table->count ? find(table, key)->value : 0; }

static bool grow(Table *table) {
  Table old = *table;
  size_t capacity = old.capacity ? 2 * old.capacity : 1024;
  Entry *entries = calloc(capacity, sizeof(Entry));
  if (!entries) return false;
  *table = (Table){entries, capacity, old.count};
  for (size_t at = 0; at < old.capacity; at++) {
    if (old.entries[at].key) *find(table, old.entries[at].key) = old.entries[at];
  }
  free(old.entries);
  return true;
}

bool table_set(Table *table, uint64_t key, uint64_t value) {
  if (2 * table->count >= table->capacity && !grow(table)) return false;
  Entry *entry = find(table, key);
  table->count += !entry->key;
  *entry = (Entry){key, value};
  return true;
}

uint64_t table_take(Table *table, uint64_t key) {
  Entry *entry = table->count ? find(table, key) : NULL;
  if (!entry || !entry->key) return 0;
  uint64_t value = entry->value;
  size_t mask = table->capacity - 1, hole = entry - table->entries;
  // Later entries move up into the hole, unless that would put them before their home.
  for (size_t at = (hole + 1) & mask; table->entries[at].key; at = (at + 1) & mask) {
    if (((at - home(table, table->entries[at].key)) & mask) >= ((at - hole) & mask)) {
      table->entries[hole] = table->entries[at];
      hole = at;
    }
  }
  table->entries[hole] = (Entry){0};
  table->count--;
  return value;
}

void table_clear(Table *table) {
  free(table->entries);
  *table = (Table){0};
}
