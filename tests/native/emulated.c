/* Runs generated code in an emulator, on memory that a test prepared: emulated LIBRARY MEMORY < COMMANDS
 *
 *     address AT OFFSET    store at byte AT the address of byte OFFSET
 *     symbol AT NAME       store at byte AT the address of a function
 *     thread AT -          start a thread on the function at byte AT, with the eleven words after it as arguments
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

typedef void Function(long, long, long, long, long, long, long, long, long, long, long);

static void *call(void *words) {
    long *w = words;
    ((Function *)w[0])(w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11]);
    return NULL;
}

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW | RTLD_GLOBAL);
    int file = open(arguments[2], O_RDWR), started = 0;
    char *memory = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    char command[16], operand[64];
    pthread_t threads[8];
    long at;
    if (!library || memory == MAP_FAILED) return 1;
    while (scanf("%15s %ld %63s", command, &at, operand) == 3) {
        void **word = (void **)(memory + at);
        if (command[0] == 'a') *word = memory + atol(operand);
        if (command[0] == 's') *word = dlsym(RTLD_DEFAULT, operand);
        if (command[0] == 't') pthread_create(&threads[started++], NULL, call, word);
    }
    while (started) pthread_join(threads[--started], NULL);
    return 0;
}
