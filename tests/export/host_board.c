/* The functions of examples/board/board.h on this computer. */
#include <stdio.h>

#include "board.h"

void board_print(const char* text) { fputs(text, stdout); }

int board_read(void* data, uint32_t bytes) {
  static FILE* file;
  if (!file) file = fopen("input", "rb");
  return fread(data, 1, bytes, file) == bytes;
}

void board_write(const void* data, uint32_t bytes) {
  static FILE* file;
  if (!file) file = fopen("output", "wb");
  fwrite(data, 1, bytes, file);
}

uint32_t board_count_instructions(void) { return 0; }

uint32_t board_stack_bytes(void) { return 0; }
