data {
  int N;
  vector[N] y;
}
parameters {
  real theta;
}
model {
  theta ~ student_t(3, 0, 1);
  y ~ normal(theta, 1);
}
