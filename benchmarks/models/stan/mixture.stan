data {
  int dim;
  real separation;
  real weight;
}
parameters {
  vector[dim] x;
}
model {
  target += log_mix(weight, normal_lpdf(x[1] | -separation / 2, 1), normal_lpdf(x[1] | separation / 2, 1));
  x[2:] ~ std_normal();
}
