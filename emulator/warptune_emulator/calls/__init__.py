"""The driver's entry points, by topic. Each is a method named as in cuda.h."""
