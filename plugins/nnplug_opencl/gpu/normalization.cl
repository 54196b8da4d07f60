// Normalise a row of LENGTH quads. The variance is that of the centred values, which a large mean
// cannot swamp.
#define QUAD_OF(array, j) TO_QUAD(LOAD_QUAD((array) + (j) * 4))
#define VALUES(j) QUAD_OF(x, row * LENGTH + (j))
float mean = 0.0f, drift = 0.0f, squares = 0.0f;
#if CENTRES
EACH(j) mean += sum_of_quad(VALUES(j));
POOL(float, mean, PLUS);
mean /= 4 * LENGTH;
#endif

// The sum of the centred values corrects what the mean lost to rounding.
EACH(j) {
    const float4 centred = VALUES(j) - mean;
    if (CENTRES) drift += sum_of_quad(centred);
    squares += sum_of_quad(centred * centred);
}
float2 both = (float2)(drift, squares);
POOL(float2, both, PLUS);
both /= 4 * LENGTH;
const float inverse = rsqrt(at_least(both.y - both.x * both.x, 0.0f) + EPSILON);

EACH(j) {
    float4 normal = (VALUES(j) - mean - both.x) * inverse * QUAD_OF(scale, j);
#if CENTRES
    normal += QUAD_OF(bias, j);
#endif
    const Y_QUAD result = FINISH_QUAD(normal, row, j * 4);
    STORE_QUAD(result, row, j * 4)
}
