data {
  int N;
  vector[N] y;
}
parameters {
  real mu;
  real<lower=-1, upper=1> phi;
  real<lower=-1, upper=1> theta;
  real<lower=0> sigma;
}
model {
  vector[N] known = mu + (phi + theta) * y;
  array[N] real m;
  m[1] = mu + phi * mu;
  for (t in 2:N) m[t] = known[t - 1] - theta * m[t - 1];
  mu ~ normal(0, 10);
  sigma ~ cauchy(0, 2.5);
  y ~ normal(m, sigma);
}
