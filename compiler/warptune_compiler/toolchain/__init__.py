"""The C compiler. NVRTC is in `warptune.internal.cuda`, since applications need it too."""
