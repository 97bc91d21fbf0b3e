/* The weights get read-only pages of their own, after everything else. */
SECTIONS {
  . = ALIGN(CONSTANT(MAXPAGESIZE)) + CONSTANT(MAXPAGESIZE);
  .warptune_weights : { KEEP(*(.warptune_weights)) }
} INSERT AFTER .bss;
