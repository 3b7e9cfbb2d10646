// report.ptx, in OpenCL C.
kernel void report(global uint* output, uint add, global const uint* input) {
  output[0] = *input + add;
  for (uint i = 0; i < 3; i++) {
    output[1 + i] = get_num_groups(i);
    output[4 + i] = get_local_size(i);
  }
}
