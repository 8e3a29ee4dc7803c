/* Calls a model named `m` on each call in standard input, and writes what it gives. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "m.h"

static long requests, allowed = -1;

void *__real_malloc(size_t);
void __real_free(void *);

void *__wrap_malloc(size_t size) {
    requests++;
    return allowed >= 0 && size > (size_t)allowed ? NULL : __real_malloc(size);
}

void __wrap_free(void *block) {
    requests++;
    __real_free(block);
}

static int64_t get(void) {
    int64_t word;
    if (fread(&word, 8, 1, stdin) != 1) exit(3);
    return word;
}

static void put(int64_t word) { fwrite(&word, 8, 1, stdout); }

/* Each block is exactly as large as it must be, so that valgrind sees any access past it. */
static void *blocks[1 << 18];
static int held;
static void *room(size_t size) { return blocks[held++] = __real_malloc(size); }

/* A tensor is its rank, sizes, bytes and data. A list or a case has a count of ports, not bytes. */
static void read_ports(ry_tensor *ports, int64_t count, const ry_tensor *earlier) {
    for (ry_tensor *port = ports; port < ports + count; port++) {
        port->rank = get();
        int64_t sizes = get();
        if (sizes < 0) {
            *port = earlier[-1 - sizes];
            continue;
        }
        int64_t *shape = sizes ? room(8 * sizes) : NULL;
        for (int64_t axis = 0; axis < sizes; axis++) shape[axis] = get();
        port->shape = shape;
        int64_t size = get();
        port->data = size ? room(size * (port->rank < 0 ? sizeof(ry_tensor) : 1)) : NULL;
        if (port->rank < 0) read_ports(port->data, size, earlier);
        else if (size && fread(port->data, size, 1, stdin) != 1) exit(3);
    }
}

/* The input says what to expect, in that form, but without the data. */
static void write_ports(const ry_tensor *ports, int64_t count) {
    for (const ry_tensor *port = ports; port < ports + count; port++) {
        if (port->rank != get()) exit(4);
        for (int64_t axis = 0, sizes = get(); axis < sizes; axis++)
            if (port->shape[axis] != get()) exit(5);
        int64_t size = get();
        if (port->rank < 0) write_ports(port->data, size);
        else fwrite(port->data, 1, size, stdout);
    }
}

int main(void) {
    ry_tensor inputs[m_INPUTS + 1], outputs[m_OUTPUTS + 1];
    m_model *m = m_create();
    if (!m) {
        fputs(m_error(NULL), stderr);
        m_destroy(m);
        return m_run(m, inputs, outputs) ? 2 : 6;
    }
    for (int64_t calls = get(); calls--;) {
        read_ports(inputs, m_INPUTS, outputs);
        allowed = get(), requests = 0;
        int status = m_run(m, inputs, outputs);
        put(status), put(requests);
        allowed = -1;
        while (held) __real_free(blocks[--held]);
        if (get() != !status) {
            fprintf(stderr, "status %d: %s\n", status, m_error(m));
            return 7;
        }
        if (status) put(strlen(m_error(m))), fputs(m_error(m), stdout);
        else write_ports(outputs, m_OUTPUTS);
    }
    m_destroy(m);
    return 0;
}
