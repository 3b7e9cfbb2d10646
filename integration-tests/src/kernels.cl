// kernels.ptx, in OpenCL C. It follows delay.cl.

kernel void mix_values(global uint* output, global const uint* input, uint len, uint add,
                       ulong nanos) {
  if (get_group_id(0) == 0) delay(nanos);
  const size_t i = get_global_id(0);
  if (i < len) output[i] = 3 * input[i] + add;
}

kernel void spin(ulong nanos) { delay(nanos); }
