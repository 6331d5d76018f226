data {
  int dim;
  real spread;
  real correlation;
}
transformed data {
  vector[dim] inverse_scales = exp(-linspaced_vector(dim, 0, log(spread)));
}
parameters {
  vector[dim] x;
}
model {
  vector[dim] u = x .* inverse_scales;
  u[1] ~ std_normal();
  u[2:] ~ normal(correlation * u[:dim - 1], sqrt(1 - square(correlation)));
}
