data {
  int dim;
  real df;
}
parameters {
  vector[dim] x;
}
model {
  target += -0.5 * (df + dim) * log1p(dot_self(x) / df);
}
