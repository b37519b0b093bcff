/* Flash starts at 0. `run` defines ram_start, where each board has 4 MB. */
ENTRY(on_reset)

SECTIONS {
  .text 0 : { KEEP(*(.vectors)) *(.text* .rodata*) }
  .ARM.exidx : { *(.ARM.exidx*) }
  data_in_flash = ALIGN(4);
  .data ram_start : AT(data_in_flash) { data_start = .; *(.data*) data_end = ALIGN(4); }
  .bss (NOLOAD) : { *(.bss* COMMON) bss_end = ALIGN(4); }
  stack_end = ram_start + 4M;
  stack_start = stack_end - 16K;
}
