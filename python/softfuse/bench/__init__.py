"""The benchmark behind `softfuse bench`: cases, contenders, timing and reports."""
