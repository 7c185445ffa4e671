// Redirects a function that a library imports, by rewriting the slots in which it keeps the address.
#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "recorder.h"

typedef struct {
  const char *name;
  struct dl_phdr_info info;
} Search;

static int is_wanted(struct dl_phdr_info *info, size_t size, void *context) {
  Search *search = context;
  const char *slash = strrchr(info->dlpi_name, '/');
  if (!slash || strcmp(slash + 1, search->name)) return 0;
  search->info = *info;
  return 1;
}

void *find_library(const char *name) {
  Search search = {.name = name};
  return dl_iterate_phdr(is_wanted, &search) ? dlopen(search.info.dlpi_name, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

static const Elf64_Phdr *find_segment(const struct dl_phdr_info *library, Elf64_Word type) {
  for (int index = 0; index < library->dlpi_phnum; index++) {
    if (library->dlpi_phdr[index].p_type == type) return &library->dlpi_phdr[index];
  }
  return NULL;
}

static void find_slots(const struct dl_phdr_info *library, Import *import) {
  uint64_t tags[DT_NUM] = {0};
  const Elf64_Dyn *tag = (void *)(library->dlpi_addr + find_segment(library, PT_DYNAMIC)->p_vaddr);
  for (; tag->d_tag; tag++) {
    if (tag->d_tag < DT_NUM) tags[tag->d_tag] = tag->d_un.d_val;
  }
  // PyPI's builds call through the first kind of relocation, and conda-forge's through the second.
  const int kinds[2][3] = {{DT_JMPREL, DT_PLTRELSZ, R_X86_64_JUMP_SLOT},
                           {DT_RELA, DT_RELASZ, R_X86_64_GLOB_DAT}};
  const Elf64_Sym *symbols = (void *)tags[DT_SYMTAB];
  for (int kind = 0; kind < 2; kind++) {
    const Elf64_Rela *entry = (void *)tags[kinds[kind][0]];
    for (size_t left = tags[kinds[kind][1]] / sizeof *entry; left--; entry++) {
      if (ELF64_R_TYPE(entry->r_info) != (uint64_t)kinds[kind][2]) continue;
      if (!strcmp((char *)tags[DT_STRTAB] + symbols[ELF64_R_SYM(entry->r_info)].st_name, import->symbol)) {
        import->slots[kind] = (void **)(library->dlpi_addr + entry->r_offset);
        break;
      }
    }
  }
}

static bool write_slot(const struct dl_phdr_info *library, void **slot, void *function) {
  // The loader has made the whole pages of this segment read-only.
  const Elf64_Phdr *sealed = find_segment(library, PT_GNU_RELRO);
  uintptr_t size = getpagesize(), page = (uintptr_t)slot & -size;
  uintptr_t start = sealed ? library->dlpi_addr + sealed->p_vaddr : 0;
  bool is_sealed = sealed && page >= (start & -size) && page < ((start + sealed->p_memsz) & -size);
  if (is_sealed && mprotect((void *)page, size, PROT_READ | PROT_WRITE)) return false;
  __atomic_store_n(slot, function, __ATOMIC_RELEASE);
  if (is_sealed) mprotect((void *)page, size, PROT_READ);
  return true;
}

static bool point(Import *import, void *function) {
  Search search = {.name = import->library};
  if (!dl_iterate_phdr(is_wanted, &search)) return false;
  if (!import->slots[0] && !import->slots[1]) find_slots(&search.info, import);
  bool is_done = import->slots[0] || import->slots[1];
  for (int kind = 0; kind < 2; kind++) {
    if (import->slots[kind]) is_done &= write_slot(&search.info, import->slots[kind], function);
  }
  return is_done;
}

bool redirect(Import *import) {
  // The slot cannot tell the real function: until its first use it holds the loader, which would overwrite
  // the hook. So look where the loader would, first among preloaded libraries such as the simulated GPU.
  if (!import->real) import->real = dlsym(RTLD_DEFAULT, import->symbol);
  void *library = import->real ? NULL : find_library(import->library);
  if (library) import->real = dlsym(library, import->symbol);
  return import->real && point(import, import->hook);
}

void restore(Import *import) {
  if (import->real) point(import, import->real);
}
