/* Classifies an image with a bundle that export.py has written, and prints the likeliest class.
 *
 *     python export.py /tmp/colours
 *     cc -I /tmp/colours/bundle classify.c /tmp/colours/bundle/model.so \
 *         -Wl,-rpath,/tmp/colours/bundle -o classify
 *     ./classify /tmp/colours/bundle /tmp/colours/image.raw
 *
 * The image is a file of float32 numbers, as [3, height, width].
 */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static int stop(const char *problem) {
    fprintf(stderr, "%s\n", problem);
    return 1;
}

int main(int count, char **words) {
    if (count != 3) return stop("usage: classify BUNDLE IMAGE");
    sot_model *model = sot_load(words[1]);
    if (!model) return stop(sot_error());

    sot_tensor image = SOT_INPUT_0, scores;
    image.sizes[0] = 1; /* The batch size is free. */
    size_t bytes = sot_tensor_bytes(&image);
    FILE *file = fopen(words[2], "rb");
    if (!file || !(image.data = malloc(bytes)) || fread(image.data, 1, bytes, file) != bytes)
        return stop("the image cannot be read, or is too small");
    fclose(file);

    if (sot_output_sizes(model, &image, &scores)) return stop(sot_error());
    float *score = scores.data = malloc(sot_tensor_bytes(&scores));
    if (sot_run(model, &image, &scores)) return stop(sot_error());

    int best = 0;
    for (int each = 1; each < scores.sizes[1]; each++)
        if (score[each] > score[best]) best = each;
    printf("class %d, score %.4f, on %s\n", best, score[best], sot_target(model));

    free(image.data);
    free(scores.data);
    sot_free(model);
    return 0;
}
