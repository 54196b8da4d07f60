/* Stands for a vendor's runtime: it prepares a dense layer in its own heap, and runs it. */
#include <stdlib.h>
#include <string.h>

typedef struct {
    int outputs, inputs;
    float values[]; /* The weights, row by row, and then the bias. */
} dsp_layer;

int dsp_live_layers;

dsp_layer *dsp_create(int outputs, int inputs, const float *weights, const float *bias) {
    size_t count = (size_t)outputs * inputs;
    dsp_layer *layer = malloc(sizeof *layer + (count + outputs) * sizeof(float));
    if (!layer) return NULL;
    layer->outputs = outputs;
    layer->inputs = inputs;
    memcpy(layer->values, weights, count * sizeof(float));
    memcpy(layer->values + count, bias, outputs * sizeof(float));
    __atomic_add_fetch(&dsp_live_layers, 1, __ATOMIC_RELAXED);
    return layer;
}

void dsp_run(const dsp_layer *layer, size_t rows, const float *x, float *y) {
    const float *bias = layer->values + (size_t)layer->outputs * layer->inputs;
    for (size_t row = 0; row < rows; row++, x += layer->inputs) {
        const float *weights = layer->values;
        for (int output = 0; output < layer->outputs; output++) {
            double sum = bias[output];
            for (int input = 0; input < layer->inputs; input++) sum += (double)x[input] * *weights++;
            *y++ = (float)sum;
        }
    }
}

void dsp_destroy(dsp_layer *layer) {
    __atomic_sub_fetch(&dsp_live_layers, 1, __ATOMIC_RELAXED);
    free(layer);
}
