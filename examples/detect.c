/* Detects objects in a binary PPM picture, with a library that `convert` wrote.
 *
 *     darknet-py convert yolov4-tiny tiny.o
 *     cc -I. examples/detect.c tiny.o -lm -lpthread -o detect
 *     ./detect < dog.ppm
 */
#include <stdio.h>
#include <stdlib.h>

#include "tiny.h"

enum { CAPACITY = 100, LONGEST_SIDE = 20000 };

int main(void) {
    int width, height;
    if (scanf("P6 %5d %5d 255", &width, &height) != 2 || getchar() == EOF || width < 1 || height < 1 ||
        width > LONGEST_SIDE || height > LONGEST_SIDE) {
        fprintf(stderr, "expected a binary PPM picture, with no comments, on stdin\n");
        return 1;
    }
    size_t bytes = (size_t)3 * width * height;
    unsigned char *pixels = malloc(bytes);
    if (!pixels || fread(pixels, 1, bytes, stdin) != bytes) {
        fprintf(stderr, "the picture is cut short, or too large\n");
        return 1;
    }
    for (size_t at = 0; at < bytes; at += 3) { /* a PPM is RGB, and the library takes BGR */
        unsigned char red = pixels[at];
        pixels[at] = pixels[at + 2];
        pixels[at + 2] = red;
    }

    tiny_model *model = tiny_open(0);
    if (!model) {
        fprintf(stderr, "this processor lacks the instructions, or there is too little memory\n");
        return 1;
    }
    tiny_detection found[CAPACITY];
    int count = tiny_detect(model, pixels, width, height, 3 * width, 0.25f, 0.45f, found, CAPACITY);
    for (int i = 0; i < count && i < CAPACITY; i++) {
        tiny_detection *box = &found[i];
        printf("%.4f %.2f %.2f %.2f %.2f %s\n", box->score, box->x1, box->y1, box->x2, box->y2,
               tiny_class_name(box->class_id));
    }
    tiny_close(model);
    free(pixels);
    return count < 0;
}
