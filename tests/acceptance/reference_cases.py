"""Each reference case as a user would fit it: a model, and the keywords that bind its table."""

import jax
import jax.numpy as jnp
from common_models import (
    linear,
    logit,
    negative_binomial,
    ordered_model,
    poisson_rate,
    probit,
    tobit,
    weibull_survival,
)
from jax.scipy import stats

import mlejax as mle


@mle.model(mu=0.0, sigma2=mle.positive())
def mean_and_variance(mu, sigma2, iq):
    return stats.norm.logpdf(iq, mu, jnp.sqrt(sigma2))


@mle.model(beta=mle.coefficients("X"), sigma2=mle.positive())
def linear_with_variance(beta, sigma2, X, performance):
    return stats.norm.logpdf(performance, X @ beta, jnp.sqrt(sigma2))


@mle.model(mu=0.0)
def unit_normal(mu, x):
    return stats.norm.logpdf(x, mu)


@mle.model(mu=0.0, sigma=mle.positive())
def normal(mu, sigma, x):
    return stats.norm.logpdf(x, mu, sigma)


@mle.model(mu=1.0, theta=mle.coefficients("X", start=1.0))
def heteroskedastic(mu, theta, X, income):
    scale = X @ theta  # No bound keeps this positive, and the log is NaN where it is not.
    return stats.norm.logpdf((income - mu) / scale) - jnp.log(scale)


@mle.model(beta=mle.coefficients("X"))
def poisson_with_exposure(beta, X, killed, kms):
    return stats.poisson.logpmf(killed, kms * jnp.exp(X @ beta))


@mle.model(beta=mle.coefficients("X"), gamma=mle.coefficients("X"))
def zero_inflated_poisson(beta, gamma, X, articles):
    inflation = jax.nn.sigmoid(X @ gamma)
    count = stats.poisson.pmf(articles, jnp.exp(X @ beta))
    return jnp.log(inflation * (articles == 0) + (1 - inflation) * count)


@mle.model(B=mle.coefficients("X", size=2))
def multinomial_logit(B, X, job):
    utilities = jnp.column_stack([jnp.zeros(len(job)), X @ B])
    return jnp.take_along_axis(jax.nn.log_softmax(utilities), job[:, None], axis=1)[:, 0]


@mle.model(mu=0.0, sigma=mle.positive(), xi=0.1)
def extreme_value(mu, sigma, xi, level):
    t = 1 + xi * (level - mu) / sigma
    return -jnp.log(sigma) - (1 + 1 / xi) * jnp.log(t) - t ** (-1 / xi)


@mle.model(shape=mle.positive(), rate=mle.positive())
def gamma_distribution(shape, rate, serving):
    return stats.gamma.logpdf(serving, shape, scale=1 / rate)


@mle.model(shape=mle.positive(), scale=mle.positive())
def weibull_distribution(shape, scale, serving):
    return jnp.log(shape / serving) + shape * jnp.log(serving / scale) - (serving / scale) ** shape


@mle.model(w=mle.bounded(0, 1), mu=mle.ordered([60.0, 70.0]), sigma=mle.positive([10.0, 10.0]))
def normal_mixture(w, mu, sigma, waiting):
    return jnp.logaddexp(
        jnp.log(w) + stats.norm.logpdf(waiting, mu[0], sigma[0]),
        jnp.log1p(-w) + stats.norm.logpdf(waiting, mu[1], sigma[1]),
    )


@mle.model(mu=0.0, omega=mle.positive(), alpha=mle.bounded(0, 1), beta=mle.bounded(0, 1))
def garch(mu, omega, alpha, beta, ret):
    def step(previous, square):
        previous_square, previous_variance = previous
        variance = omega + alpha * previous_square + beta * previous_variance
        return (square, variance), variance

    squares = (ret - mu) ** 2
    _, variances = jax.lax.scan(step, (squares.mean(), squares.mean()), squares)
    return stats.norm.logpdf(ret, mu, jnp.sqrt(variances))


CASES = {
    "iq_normal": (mean_and_variance, {}),
    "iq_performance_regression": (linear_with_variance, {"X": "~ iq_centred"}),
    "grades_logit": (logit, {"y": "grade", "X": "~ gpa + tuce + psi"}),
    "right_turns_poisson": (poisson_rate, {"y": "turns", "start": {"rate": 0.5}}),
    "normal_mean_known_sd": (unit_normal, {}),
    "normal_small_sample": (normal, {}),
    "income_education_normal": (
        linear,
        {"y": "income", "X": "~ educate", "start": {"beta": [1.0, 1.0]}},
    ),
    "income_education_age_normal": (linear, {"y": "income", "X": "~ educate + age"}),
    "income_education_heteroskedastic": (heteroskedastic, {"X": "~ educate"}),
    "income_education_age_heteroskedastic": (heteroskedastic, {"X": "~ educate + age"}),
    "union_probit_clustered": (
        probit,
        {"y": "union", "X": "~ education + experience + female + blue_collar + south"},
    ),
    "driver_deaths_poisson_hac": (
        poisson_with_exposure,
        {"X": "~ law + petrol_price + cos12 + sin12"},
    ),
    "school_absence_negative_binomial": (
        negative_binomial,
        {"y": "days", "X": "~ non_aboriginal + male + form1 + form2 + form3 + slow_learner"},
    ),
    "articles_zero_inflated_poisson": (
        zero_inflated_poisson,
        {"X": "~ female + married + kids + prestige + mentor"},
    ),
    "affairs_tobit": (
        tobit,
        {"y": "affairs", "X": "~ age + yearsmarried + religiousness + occupation + rating"},
    ),
    "lung_cancer_weibull_aft": (weibull_survival, {"X": "~ age + female + ecog"}),
    "wine_ordered_logit": (
        ordered_model(jax.nn.sigmoid, levels=5),
        {"y": "rating", "X": ["warm", "contact"]},
    ),
    "housing_ordered_logit_frequency_weights": (
        ordered_model(jax.nn.sigmoid, levels=3),
        {
            "y": "satisfaction",
            "X": "~ 0 + influence_medium + influence_high + apartment + atrium + terrace"
            " + contact_high",
            "freq_weights": "freq",
        },
    ),
    "bank_jobs_multinomial_logit": (multinomial_logit, {"X": "~ education + minority"}),
    "sea_level_gev": (extreme_value, {}),
    "serving_size_gamma": (gamma_distribution, {}),
    "serving_size_weibull": (weibull_distribution, {}),
    "geyser_normal_mixture": (normal_mixture, {}),
    "exchange_rate_garch": (garch, {}),
    "birth_weight_three_tests": (
        logit,
        {"y": "low", "X": "~ age + mother_weight + smoke + hypertension + black + other"},
    ),
}
