/* `run` defines where each board has its RAM, and room for constants. */
ENTRY(on_reset)

MEMORY {
  CODE : ORIGIN = 0, LENGTH = 512K
  CONSTANTS : ORIGIN = constants_start, LENGTH = 16M
  RAM : ORIGIN = ram_start, LENGTH = 4M - 16K
}
stack_start = ORIGIN(RAM) + LENGTH(RAM);
stack_end = stack_start + 16K;

SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text*) } > CODE
  .ARM.exidx : { *(.ARM.exidx*) } > CODE
  .rodata : { *(.rodata*) . = ALIGN(4); data_in_flash = .; } > CONSTANTS
  .data : { data_start = .; *(.data*) . = ALIGN(4); data_end = .; } > RAM AT > CONSTANTS
  .bss (NOLOAD) : { *(.bss* COMMON) . = ALIGN(4); bss_end = .; } > RAM AT > RAM
}
