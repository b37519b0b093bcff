/* What a program may use on the emulated boards. QEMU passes each request on to your computer. */
#ifndef BOARD_H_
#define BOARD_H_

#include <stdint.h>

/* There is no `printf`, so format the text with `snprintf` first. */
void board_print(const char* text);

/* These two work on the files "input" and "output" in the current folder. The first returns 0 at
   the end of its file. */
int board_read(void* data, uint32_t bytes);
void board_write(const void* data, uint32_t bytes);

/* Returns how many instructions have run since the last call, to the nearest 40. */
uint32_t board_count_instructions(void);

/* Returns the most stack that has been in use so far. */
uint32_t board_stack_bytes(void);

#endif
