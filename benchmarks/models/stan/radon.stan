data {
  int N;
  int K;
  matrix[N, K] X;
  vector[N] y;
  int J;
  array[N] int group;
}
parameters {
  real mu;
  vector[K] beta;
  real<lower=0> tau;
  real<lower=0> sigma;
  vector[J] z;
}
model {
  mu ~ normal(0, 10);
  beta ~ normal(0, 10);
  tau ~ std_normal();
  sigma ~ std_normal();
  z ~ std_normal();
  y ~ normal_id_glm(X, (mu + tau * z)[group], beta, sigma);
}
