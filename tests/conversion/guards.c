/* Uses the detector `one` and the classifier `two_2` together, and in every wrong way. Prints what it gets. */
#include <assert.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "one.h"
#include "two-2.h"

enum { WIDTH = 37, HEIGHT = 23, ROW = 3 * WIDTH + 5, MOST = 500 };
static unsigned char pixels[HEIGHT * ROW];
static one_detection expected[MOST];
static int count;

static void *detect_often(void *model) {
    one_detection found[MOST];
    for (int round = 0; round < 200; round++) {
        assert(one_detect(model, pixels, WIDTH, HEIGHT, ROW, 0.2f, 0.45f, found, MOST) == count);
        assert(!memcmp(found, expected, count * sizeof *found));
    }
    return NULL;
}

static long pages(void) {
    long total;
    FILE *file = fopen("/proc/self/statm", "r");
    assert(fscanf(file, "%ld", &total) == 1);
    fclose(file);
    return total;
}

int main(void) {
    for (size_t at = 0; at < sizeof pixels; at++) pixels[at] = (unsigned char)(at * at % 251);
    one_model *first = one_open(1), *second = one_open(3);
    two_2_model *classifier = two_2_open(0);
    if (!first) return puts("no processor") < 0;
    count = one_detect(first, pixels, WIDTH, HEIGHT, ROW, 0.2f, 0.45f, expected, MOST);
    assert(count > 2 && count < MOST);

    pthread_t threads[3];
    for (int i = 0; i < 3; i++) pthread_create(&threads[i], NULL, detect_often, i ? second : first);
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);

    one_detection *two = malloc(2 * sizeof *two);
    assert(one_detect(first, pixels, WIDTH, HEIGHT, ROW, 0.2f, 0.45f, two, 2) == count);
    assert(!memcmp(two, expected, 2 * sizeof *two));
    assert(one_detect(first, pixels, WIDTH, HEIGHT, ROW, 0.2f, 0.45f, NULL, 0) == count);
    assert(one_detect(NULL, pixels, WIDTH, HEIGHT, ROW, 0.2f, 0.45f, two, 2) == -1);
    assert(one_detect(first, NULL, WIDTH, HEIGHT, ROW, 0.2f, 0.45f, two, 2) == -1);
    assert(one_detect(first, pixels, 0, HEIGHT, ROW, 0.2f, 0.45f, two, 2) == -1);
    assert(one_detect(first, pixels, WIDTH, -1, ROW, 0.2f, 0.45f, two, 2) == -1);
    assert(one_detect(first, pixels, WIDTH, HEIGHT, WIDTH, 0.2f, 0.45f, two, 2) == -1);
    assert(one_detect(first, pixels, 0x60000000, 1, ROW, 0.2f, 0.45f, two, 2) == -1);
    assert(one_detect(first, pixels, WIDTH, HEIGHT, ROW, NAN, 0.45f, two, 2) == -1);
    assert(one_detect(first, pixels, WIDTH, HEIGHT, ROW, 0.2f, 45, two, 2) == -1);
    assert(one_detect(first, pixels, WIDTH, HEIGHT, ROW, 0.2f, 0.45f, NULL, 2) == -1);
    assert(one_detect(first, pixels, WIDTH, HEIGHT, ROW, 0.2f, 0.45f, two, -1) == -1);
    assert(!one_open(-1) && !one_class_name(-1) && !one_class_name(ONE_CLASSES));
    free(two);

    float probabilities[TWO_2_CLASSES], total = 0;
    assert(two_2_classify(classifier, pixels, WIDTH, HEIGHT, ROW, NULL) == -1);
    assert(two_2_classify(classifier, pixels, WIDTH, HEIGHT, ROW, probabilities) == 0);
    for (int i = 0; i < TWO_2_CLASSES; i++) total += probabilities[i];
    assert(fabsf(total - 1) < 1e-5f);
    one_close(first), one_close(second), one_close(NULL), two_2_close(classifier);

    long before = 0;
    for (int round = 0; round < 300; round++) {
        one_model *model = one_open(2);
        assert(one_detect(model, pixels, WIDTH, HEIGHT, ROW, 0, 0.45f, NULL, 0) > 0);
        one_close(model);
        before = round == 20 ? pages() : before;
    }
    assert(pages() <= before + 64);
    printf("%s|%s", one_class_name(0), one_class_name(1));
    return 0;
}
