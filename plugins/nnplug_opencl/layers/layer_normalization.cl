// Normalise a row. The variance is that of the centred values, which a large mean cannot swamp.
#define VALUE(j) REAL(x[row * LENGTH + (j)])
#if CENTRES
float total = 0.0f;
EACH(j) total += VALUE(j);
POOL(float, total, PLUS);
const float rough_mean = total / LENGTH;

// The sum of the centred values corrects what the mean lost to rounding.
float drift = 0.0f, squares = 0.0f;
EACH(j) {
    drift += VALUE(j) - rough_mean;
    squares += squared(VALUE(j) - rough_mean);
}
POOL(float, drift, PLUS);
POOL(float, squares, PLUS);
drift /= LENGTH;
const float inverse = 1.0f / SQRT(at_least(squares / LENGTH - drift * drift, 0.0f) + EPSILON);

EACH(j) {
    const float normal = (VALUE(j) - rough_mean - drift) * inverse;
    y[row * LENGTH + j] = STORED(normal * REAL(scale[j]) + REAL(bias[j]));
}
#else
float squares = 0.0f;
EACH(j) squares += squared(VALUE(j));
POOL(float, squares, PLUS);
const float inverse = 1.0f / SQRT(squares / LENGTH + EPSILON);
EACH(j) y[row * LENGTH + j] = STORED(VALUE(j) * inverse * REAL(scale[j]));
#endif
