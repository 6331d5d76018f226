data {
  int N;
  int K;
  matrix[N, K] X;
  array[N] int y;
  int J;
  array[N] int group;
}
parameters {
  vector[K] beta;
  real<lower=0> tau;
  vector[J] z;
}
model {
  beta ~ normal(0, 2);
  tau ~ std_normal();
  z ~ std_normal();
  y ~ bernoulli_logit_glm(X, (tau * z)[group], beta);
}
