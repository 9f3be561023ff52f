"""Compiles ops to a plan and to OpenCL C. It needs no device."""
