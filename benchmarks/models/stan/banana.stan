data {
  int dim;
  real bend;
}
parameters {
  vector[dim] x;
}
model {
  x[1] ~ std_normal();
  x[2] ~ normal(bend * (square(x[1]) - 1), 1);
  x[3:] ~ std_normal();
}
