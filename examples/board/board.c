/* The start-up code for QEMU's MPS2 and MPS3 boards. `run` defines TIMER_MHZ. */
#include "board.h"

#include <stddef.h>

/* From board.ld. */
extern uint32_t data_in_flash[], data_start[], data_end[], bss_end[], stack_start[], stack_end[];

int main(void);

enum { OPEN = 0x01, PRINT = 0x04, WRITE = 0x05, READ = 0x06, EXIT = 0x18 };
enum { FOR_READING = 1, FOR_WRITING = 5, HAS_SUCCEEDED = 0x20026, HAS_FAILED = 0x20023 };

typedef struct {
  uint32_t control, reload, count;
} SysTick;

#define TIMER ((volatile SysTick*)0xE000E010)
#define LAST_TICK 0xFFFFFFu
#define COPROCESSOR_ACCESS (*(volatile uint32_t*)0xE000ED88)
#define UNUSED_STACK 0x5AC35AC3u

static volatile uint32_t timer_rounds;

/* Makes a request by Arm's semihosting. */
static uint32_t ask_host(uint32_t request, const void* argument) {
  register uint32_t result __asm__("r0") = request;
  register const void* second __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xAB" : "+r"(result) : "r"(second) : "memory");
  return result;
}

void board_print(const char* text) { ask_host(PRINT, text); }

/* Opens the file on first use. Returns how many bytes are left over. */
static uint32_t transfer(uint32_t request, uint32_t* file, const uint32_t* opening,
                         const void* data, uint32_t bytes) {
  if (!*file) *file = ask_host(OPEN, opening);
  const uint32_t arguments[] = {*file, (uint32_t)data, bytes};
  return ask_host(request, arguments);
}

int board_read(void* data, uint32_t bytes) {
  static uint32_t file;
  const uint32_t opening[] = {(uint32_t)"input", FOR_READING, sizeof "input" - 1};
  return transfer(READ, &file, opening, data, bytes) == 0;
}

void board_write(const void* data, uint32_t bytes) {
  static uint32_t file;
  const uint32_t opening[] = {(uint32_t)"output", FOR_WRITING, sizeof "output" - 1};
  transfer(WRITE, &file, opening, data, bytes);
}

/* With `-icount shift=0`, QEMU's clock moves by one nanosecond for each instruction. */
uint32_t board_count_instructions(void) {
  static uint32_t before;
  uint32_t rounds, now;
  do {
    rounds = timer_rounds;
    now = rounds * (LAST_TICK + 1) + (-TIMER->count & LAST_TICK);
  } while (rounds != timer_rounds);
  const uint32_t ticks = now - before;
  before = now;
  return ticks / TIMER_MHZ * 1000 + ticks % TIMER_MHZ * 1000 / TIMER_MHZ;
}

uint32_t board_stack_bytes(void) {
  const uint32_t* word = stack_start;
  while (*word == UNUSED_STACK) ++word;
  return 4 * (uint32_t)(stack_end - word);
}

/* The C library gets its heap here, from the RAM between the variables and the stack. Without a
   heap, not even `snprintf` would link. */
void* _sbrk(ptrdiff_t bytes) {
  static ptrdiff_t used;
  if (bytes > (char*)stack_start - (char*)bss_end - used) return (void*)-1;
  used += bytes;
  return (void*)((uintptr_t)bss_end + used - bytes);
}

static void on_timer(void) { ++timer_rounds; }

static void on_fault(void) {
  board_print("The program has faulted.\n");
  ask_host(EXIT, (const void*)HAS_FAILED);
}

void on_reset(void) {
  COPROCESSOR_ACCESS = 0xF << 20; /* This turns the FPU and Helium on. */
  __asm__ volatile("dsb; isb");
  for (volatile uint32_t* word = data_start; word < bss_end; ++word) {
    *word = word < data_end ? data_in_flash[word - data_start] : 0;
  }
  for (volatile uint32_t* word = stack_start; word + 16 < stack_end; ++word) *word = UNUSED_STACK;
  TIMER->reload = LAST_TICK;
  TIMER->count = 0;
  TIMER->control = 7; /* It runs on the core's clock, and interrupts. */
  ask_host(EXIT, (const void*)(main() ? HAS_FAILED : HAS_SUCCEEDED));
}

__attribute__((section(".vectors"), used)) static const struct {
  uint32_t* stack;
  void (*handlers[15])(void);
} vectors = {stack_end,
             {on_reset, on_fault, on_fault, on_fault, on_fault, on_fault, [14] = on_timer}};
