data {
  int dim;
  real scale;
}
parameters {
  vector[dim] x;
}
model {
  x[1] ~ normal(0, scale);
  x[2:] ~ normal(0, exp(x[1] / 2));
}
