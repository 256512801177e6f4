"""The tolerances and thresholds of `solve` and `diagnose`, with the tests that exercise them.

Units: "loglik" is a difference in log-likelihood, and "SE" a distance in standard errors. The
(Newton) decrement, in SE^2, is the squared distance to the maximum: twice the predicted gain.
The "blur" is the decrement that comes from merely rounding the coordinates to float64, and a gain
is "faint" if rounding error in the function could account for it.
"""

import sys

# Rounding and guards, for all methods: tests/acceptance/test_hard_cases.py
EPSILON = sys.float_info.epsilon
ROUNDING = 20 * EPSILON  # relative error of a computed log-likelihood or slope
SAME_VALUE = 1e-14  # relative difference between log-likelihoods that count as equal
TINY = 1e-300  # keeps a length or a slope from being exactly zero
LEAST_CURVATURE = 1e-100  # floor on a curvature that is divided by
LEAST_SCALE = 1e-150  # a smaller root of a curvature counts as zero
RUNAWAY = 1e25  # no log-likelihood is this large
FAINT_GAIN = 1e-3  # loglik that cancellation inside the function could account for
FAINT_SHARE, FAINT_UP_TO = 1e-8, 1e8  # added to that: this share of the value, up to this value
CLEAR_OF_NOISE = 10  # multiple of a rounding error beyond which a change is real
MOST_BLUR = 1e-3  # SE^2: the most blur that a tolerance is widened for
BLURRED = 1e-2  # SE^2 of blur at which float64 cannot locate the maximum

# Bounds (charts.py): tests/acceptance/test_hard_cases.py
INSIDE = 0.1  # share of the way to a bound that a Newton step at an interior maximum may go
INSET = 0.1  # a start on a bound moves in by this share of the range, or of 1 if that is less
SHORT_STEP = 0.05  # share of the way to a bound; after a shorter Newton step, charts are straight
SHORT_OF_BOUND = 0.99  # share of the way to a bound that a straight step may go
LONGEST_CURVED_STEP = 4.0  # in the log or logit of a bounded coordinate
DAMPING = 0.01  # share of the total predicted gain, added to such a coordinate's curvature

# The quadratic model (quadratic.py): tests/acceptance/test_hard_cases.py
ILL_CONDITIONED = 1e-9  # eigenvalue ratio below which weak directions are differentiated again
STRETCH_TO, STRETCH_FROM = 1e-8, 1e-16  # the ratio that they are scaled to, and the least assumed
NULL = 1e-25  # eigenvalue ratio below which even that cannot tell curvature from rounding
NULL_SLOPE = 1e-9  # relative slope that is rounding, along a direction with no curvature
SADDLE = -1e-3  # scaled curvature; a milder one may be a flat ridge seen from just beside it

# The trust region (steps.py): tests/acceptance/test_hard_cases.py
ACCEPTED_RATIO = 1e-3  # of the actual to the predicted gain, above which a step is taken
POOR_RATIO, GOOD_RATIO = 0.25, 0.75  # the same, below which the radius shrinks and above, grows
SHORT_RATIO = 1.15  # the same, above which the step was too short
FULL_GAIN = 0.4999  # share of the decrement that is predicted for a whole Newton step
NO_GAIN = 1e-30  # loglik: a predicted gain that is zero
STEEPER = 1.1  # growth of the slope over a step that shows it to be rounding
UNDER_RADIUS, OVER_RADIUS = 0.9, 1.05  # shares of the radius between which a step reaches it
NEAR_SADDLE = 1e-2  # SE^2 within which a step follows negative curvature
CORRECTABLE = 100  # multiple of the rounding error that a step must promise, to be corrected
WORTH_CORRECTING = 0.2  # share of a step's shortfall that a correction must promise
SLACK, CORRECTED_SLACK = 0.35, 0.8  # shares of the predicted gain by which a faint one may err
LEAST_CREDIBLE, MOST_CREDIBLE = 0.05, 2.5  # of the gain that the slopes imply to the predicted gain
CONTRACTION = 0.02  # share of the decrement that a converging Newton step leaves

# Newton's method (newton.py): tests/acceptance/test_diagnoses.py
CONVERGED = 1e-10  # SE^2: the default tolerance
POLISHED = 1e-19  # SE^2 beyond which no digits are left to gain
QUADRATIC_RATE = 1e-3  # ratio of successive decrements below which digits are still doubling
AT_LIMIT = 1e-7  # SE^2 left beside a bound that cannot be reached, where rounding grows
OUT_OF_REACH = 1e-3  # loglik short of a target, even after ten times the decrement
UNRESOLVED = 1e4  # multiple of the value that rounding the coordinates may cost
LINEAR_TO_BOUND = 0.1  # relative change of the slope on the way to a bound that counts as none
RUNNING_OFF = 0.3  # a step in the log that, repeated, means a run to a bound or to infinity
STALEST = 1e6  # how many times a remembered scale may exceed the present one
LEAST_DECAY = 1e-3  # floor on the log of the ratio of successive slopes, when extrapolating
PROJECTION_GAIN = 0.1  # loglik left on the way to a bound, below which the bound itself is tried
PROJECTION_REACH = 2.5  # the most Newton steps away that this bound may be

# The convergence check (certificate.py): tests/acceptance/test_hard_cases.py
NOISE_LIMITED = 1e-8  # SE^2 that is accepted where no step can reduce it
PROBE = 1e-4  # SE: the step over which the quadratic model is tested
STEADY = 0.1  # relative change in the information over that step
STEADY_VALUE = 0.01  # share of a faint gain by which the value may depart from the model
TOUCHING = 0.02  # SE from a bound, within which further probes are made

# Compiled Newton steps (lockstep.py, boundary.py): tests/scale/test_fit_many.py
LANE_NOISE = 1e-7  # loglik that an accepted step may lose
LANE_SAME_VALUE = 1e-11  # relative difference between two ways of summing one log-likelihood
LANE_PIVOT = 1e-12  # share of its diagonal element below which a pivot is not positive
LANE_INFLATION = 1e8  # the largest variance inflation factor of a well conditioned maximum
LANE_BLUR = 1e-12  # SE^2 that rounding a coordinate may cost there
LANE_LEAST_STEP = 1e-3 * PROBE  # SE: a shorter step tests nothing
LANE_STEADY, LANE_WIDENING = 0.05, 0.4  # relative changes in a variance over a step
LANE_ERROR = 2e-6  # relative error allowed in a standard error
LANE_NEAR = 0.05  # SE from a stationary point, within which growing errors show it is irregular
LANE_PRESSED = 1e-4  # loglik per SE: a slope that plainly holds a coordinate on its bound
LANE_RUNNING_OFF = 0.5  # a step in the log that, so near, means a run to a bound or to infinity

# L-BFGS, optax and Newton-CG (first_order.py, matrix_free.py): tests/engine/test_solvers.py
ARMIJO, WOLFE = 1e-4, 0.9  # the line search's sufficient increase and curvature conditions
LEAST_PROGRESS = 1e-7  # loglik gained over a window of optax steps
CG_RESIDUAL = 1e-3  # relative, at which conjugate gradients stop
CG_FLOOR = 1e-15  # share of the value below which a decrement is rounding
CG_DIFFERENCE = 1e-4  # the largest element of a step that differences the gradient
CG_FADING = 0.7  # share of a curvature left after the last step, below which it is vanishing
KRYLOV_BREAKDOWN = 1e-6  # length of a new Krylov vector that adds no direction
LEAST_MINIBATCH_PROGRESS = 1e-2  # loglik gained over a window of noisy steps

# Steering by a sample (subsample.py): tests/scale/test_large_fits.py
PILOT_CONVERGED = 0.2  # SE^2 for each parameter, in the sample's own fit
LIKE_SAMPLE = 5  # factor within which the sample must give the information in every direction
SLOWEST_CONTRACTION = 0.8  # ratio of successive slopes at which quasi-Newton steps are given up
NEAR_ENOUGH = 0.06  # SE from the maximum, at which the exact Hessian is taken
FURTHEST_NEAR = 0.5  # the same on a GPU, if the sample shows that the Hessian changes slowly
STEERED_ERROR = 1e-5  # SE by which the sample may correct the estimates
STEERED_NOISE = 5  # standard deviations by which the sample may misjudge a third derivative
STEERED_CAUTION = 10  # factor for a direction that the last step but one hardly moved in
STEERED_VARIANCE = 1e-4  # relative change in a variance over the last step

# Kinks and edges (roughness.py, evolution.py, case.py): tests/engine/test_irregular_fits.py
NEARLY_STATIONARY = 1e-3  # SE^2 that noise may leave where a solver stops
REACH_FALL = 0.1  # loglik lost at the distance that defines a coordinate's reach
SCREEN_MISMATCH, MISMATCH = 0.02, 0.2  # shares of a change that Simpson's rule does not explain
LEAST_JUMP, JUMP_SHARE = 1e-4, 1e-13  # a step in the value exceeds this loglik plus this share
LEAST_TURN = 1e-9  # loglik: floor on the change that a mismatch is a share of
ON_EDGE, ON_EDGE_ROUNDING = 1e-3, 1e3 * EPSILON  # gap, as a share of the reach or the coordinate
LEANING = 0.2  # share that a kink adds to another coordinate's variance, to be blamed too
LEAST_LEFT = 1e-3  # floor on the share of a kink's curvature that is left after profiling
NOISE_STEP, NOISE_STEP_SE = 1e-6, 1e-3  # the step that measures noise: relative, and at most in SE
SETTLED = 1e-11  # loglik between the best point and the last parent, at which CMA-ES stops

# Unbounded likelihoods (poles.py): tests/acceptance/test_hard_cases.py
POLE_RISE = 1e-2  # loglik gained as the distance to a pole shrinks by a constant factor
POLE_SLOWING, POLE_QUICKENING = 0.3, 10  # range of the ratio of two such gains in succession
POLE_CLEARS = 1e-4  # share of the blur that is left after backing away from the pole

# Flat profiles (suspects.py, scans.py, flatness.py): tests/acceptance/test_hard_cases.py
WEAK_SLOPE = 1e-5  # loglik per SE that is too little to show that a bound is active
LEAST_PIVOT = 1e-8  # a coordinate's part in a unit direction, below which it pins nothing
LEVEL, RISE, FALL = 1e-8, 1e-4, 1e-3  # loglik: no change in a profile, a real gain, a real loss
RISE_OVER_NOISE = 300  # multiple of the rounding error that a real gain must exceed too
NOISY, NOISY_RETURNING = 3e-5, 0.1  # loglik of rounding that ends a profile; more on the way back
VANISHED = 1e-12  # share of the greatest curvature seen, below which none is left
PLATEAU = 1e3  # multiple of a coordinate's size at which its standard error says nothing
SHORT_PROBE, LONG_PROBE = 1e-7, 1e-2  # SE, for fast-changing curvature and for a noisy function
MOVES, UNMOVED = 1e-2, 1e-6  # a value moves by this many SE plus this share of itself

# Other starts (search.py): tests/acceptance/test_hard_cases.py
TIE = 1e-4  # loglik between maxima that count as equally high
REGULAR_TIE = 1e-6  # loglik by which a regular maximum must beat an irregular one
NEARER = 1e-3  # relative squared distance by which a tied maximum must be nearer the start
WORTH_MENTIONING = 20.0  # loglik below the best, within which a maximum is a rival
CONCAVE_JITTER, CONCAVE_SLACK = 1e-7, 1e-6  # relative slack in the curvature and in the value

# What is reported (case.py, messages.py): tests/acceptance/test_hard_cases.py
CERTAIN = 1e-6  # a probability or a share this near 1 is 1
WORTH_BLAMING = 0.01  # share of the steepest scaled slope, from which a coordinate is named
DISTINCT = 1e-3  # relative difference between two values that are reported as different
