#include "net/wire/loan.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

struct loan {
    _Atomic size_t references;
    const uint8_t *original;
    mapping own;
};

loan *loan_new(mapping shared)
{
    loan *self = malloc(sizeof *self);
    /* An old size of 0 maps the same pages again, and needs no descriptor. */
    void *base = self ? mremap(shared.base, 0, shared.size, MREMAP_MAYMOVE) : MAP_FAILED;
    if (base == MAP_FAILED) {
        free(self);
        return NULL;
    }
    *self = (loan){.references = 1, .original = shared.base, .own = {base, shared.size}};
    return self;
}

const uint8_t *loan_address(const loan *self, const uint8_t *original)
{
    return self->own.base + (original - self->original);
}

loan *loan_hold(loan *self)
{
    atomic_fetch_add(&self->references, 1);
    return self;
}

void loan_release(loan *self)
{
    if (self && atomic_fetch_sub(&self->references, 1) == 1) {
        segment_unmap(&self->own);
        free(self);
    }
}
