#include "runtime/protocol/space.h"

#include <stdio.h>
#include <stdlib.h>

#include "ipc/buffer.h"
#include "ipc/ring.h"
#include "ipc/segment.h"

#define LARGEST_SIZE ((size_t)1 << 48)

enum { NAME_SIZE = 256 };

typedef enum node_kind { NODE_MALFORMED, NODE_BRANCH, NODE_LEAF, NODE_OBJECT } node_kind;

/* For a branch, `header` is its map or list of spaces, and `children` what follows that. */
static node_kind read_node(vecenv_bytes node, vecenv_value *header, vecenv_bytes *children)
{
    if (vecenv_find(node, "spaces", children)) {
        bool is_container = vecenv_read(children, header) &&
                            (header->type == VECENV_MAP || header->type == VECENV_LIST);
        return is_container ? NODE_BRANCH : NODE_MALFORMED;
    }
    if (vecenv_find(node, "dtype", children)) {
        return NODE_LEAF;
    }
    return find_typed(node, "type", VECENV_STRING, header) ? NODE_OBJECT : NODE_MALFORMED;
}

static bool read_leaf(vecenv_bytes node, vecenv_leaf *leaf)
{
    vecenv_value value;
    vecenv_bytes shape;
    if (!find_typed(node, "dtype", VECENV_INTEGER, &value) || value.integer < 0 ||
        value.integer > VECENV_FLOAT64) {
        return false;
    }
    leaf->dtype = (vecenv_dtype)value.integer;
    leaf->row_size = vecenv_dtype_size(leaf->dtype);
    /* A column has one more axis than its leaf. */
    if (!vecenv_find(node, "shape", &shape) || !read_typed(&shape, VECENV_LIST, &value) ||
        value.size >= VECENV_MAX_DIMS) {
        return false;
    }
    leaf->ndim = (uint32_t)value.size;
    for (uint32_t axis = 0; axis < leaf->ndim; axis++) {
        if (!read_typed(&shape, VECENV_INTEGER, &value) || (uint64_t)value.integer > UINT32_MAX ||
            __builtin_mul_overflow(leaf->row_size, value.integer, &leaf->row_size)) {
            return false;
        }
        leaf->shape[axis] = (uint32_t)value.integer;
    }
    return true;
}

static vecenv_status add_leaf(space *self, vecenv_bytes node, const char *name)
{
    vecenv_leaf leaf = {0};
    if (!read_leaf(node, &leaf)) {
        return VECENV_E_INVALID;
    }
    vecenv_leaf *leaves = realloc(self->leaves, (self->leaf_count + 1) * sizeof *leaves);
    if (!leaves) {
        return VECENV_E_NO_MEMORY;
    }
    self->leaves = leaves;
    leaf.name = strdup(name);
    leaves[self->leaf_count++] = leaf;
    return leaf.name ? VECENV_OK : VECENV_E_NO_MEMORY;
}

static void name_child(char *name, const char *parent, vecenv_bytes key, size_t index)
{
    vecenv_value text;
    const char *dot = *parent ? "." : "";
    if (read_typed(&key, VECENV_STRING, &text)) {
        int length = text.size < NAME_SIZE ? (int)text.size : NAME_SIZE;
        snprintf(name, NAME_SIZE, "%s%s%.*s", parent, dot, length, (const char *)text.data);
    } else {
        snprintf(name, NAME_SIZE, "%s%s%zu", parent, dot, index);
    }
}

static vecenv_status collect_leaves(space *self, vecenv_bytes node, const char *name, int depth)
{
    vecenv_value header;
    vecenv_bytes children;
    node_kind kind = read_node(node, &header, &children);
    if (kind == NODE_MALFORMED || depth > SPACE_MAX_DEPTH) {
        return VECENV_E_INVALID;
    }
    if (kind == NODE_LEAF) {
        return add_leaf(self, node, name);
    }
    self->object_count += kind == NODE_OBJECT;
    vecenv_status status = VECENV_OK;
    for (size_t i = 0; kind == NODE_BRANCH && i < header.size && status == VECENV_OK; i++) {
        char child_name[NAME_SIZE];
        vecenv_bytes key = {0};
        vecenv_bytes child;
        if ((header.type == VECENV_MAP && !vecenv_take(&children, &key)) ||
            !vecenv_take(&children, &child)) {
            return VECENV_E_INVALID;
        }
        name_child(child_name, name, key, i);
        status = collect_leaves(self, child, child_name, depth + 1);
    }
    return status;
}

vecenv_status space_parse(space *self, vecenv_bytes description, const char *key)
{
    vecenv_bytes root;
    if (!vecenv_find(description, key, &root)) {
        return VECENV_E_INVALID;
    }
    buffer_append(&self->encoded, root.data, root.size);
    return self->encoded.failed ? VECENV_E_NO_MEMORY : collect_leaves(self, root, "", 0);
}

void space_free(space *self)
{
    for (size_t i = 0; i < self->leaf_count; i++) {
        free((char *)self->leaves[i].name);
    }
    free(self->leaves);
    vecenv_buffer_free(&self->encoded);
    *self = (space){0};
}

bool space_same_leaves(const space *self, const vecenv_leaf *leaves, size_t count)
{
    bool same = self->leaf_count == count;
    for (size_t i = 0; same && i < count; i++) {
        const vecenv_leaf *own = &self->leaves[i];
        same = own->dtype == leaves[i].dtype && own->ndim == leaves[i].ndim &&
               memcmp(own->shape, leaves[i].shape, sizeof own->shape) == 0;
    }
    return same;
}

typedef struct row_cursor {
    const vecenv_leaf *leaf;
    void *const *column;
    size_t row;
    vecenv_bytes objects;
} row_cursor;

static void write_leaf_row(row_cursor *at, vecenv_buffer *out)
{
    const vecenv_leaf *leaf = at->leaf++;
    vecenv_value row = {.type = leaf->ndim ? VECENV_ARRAY : VECENV_SCALAR,
                        .dtype = leaf->dtype,
                        .ndim = leaf->ndim,
                        .data = (const uint8_t *)*at->column++ + at->row * leaf->row_size};
    memcpy(row.shape, leaf->shape, sizeof row.shape);
    vecenv_write(out, &row);
}

static void write_node_row(vecenv_bytes node, row_cursor *at, vecenv_buffer *out)
{
    vecenv_value header;
    vecenv_bytes children;
    vecenv_bytes item = {0};
    node_kind kind = read_node(node, &header, &children);
    if (kind == NODE_LEAF) {
        write_leaf_row(at, out);
    } else if (kind == NODE_BRANCH) {
        write_header(out, header.type == VECENV_MAP ? VECENV_MAP : VECENV_TUPLE, header.size);
        for (size_t i = 0; i < header.size; i++) {
            if (header.type == VECENV_MAP && vecenv_take(&children, &item)) {
                write_encoded(out, item);
            }
            vecenv_take(&children, &item);
            write_node_row(item, at, out);
        }
    } else {
        vecenv_take(&at->objects, &item);
        write_encoded(out, item);
    }
}

void space_write_row(const space *self, void *const *columns, size_t row, vecenv_bytes objects,
                     vecenv_buffer *out)
{
    vecenv_value list_header;
    vecenv_read(&objects, &list_header);
    row_cursor at = {self->leaves, columns, row, objects};
    write_node_row(buffer_bytes(&self->encoded), &at, out);
}

static size_t column_size(size_t row_size, uint32_t num_envs)
{
    return round_up(row_size * num_envs, CACHE_LINE);
}

size_t slot_size(const space *observation, uint32_t num_envs)
{
    size_t size = column_size(sizeof(double), num_envs) + 2 * column_size(1, num_envs);
    for (size_t i = 0; i < observation->leaf_count; i++) {
        size_t row_size = observation->leaves[i].row_size;
        if (row_size > LARGEST_SIZE / num_envs || size > LARGEST_SIZE) {
            return SIZE_MAX;
        }
        size += column_size(row_size, num_envs);
    }
    return round_up(size, SEGMENT_ALIGNMENT);
}

static void *next_column(uint8_t **cursor, size_t row_size, uint32_t num_envs, uint32_t first_env)
{
    uint8_t *rows = *cursor + first_env * row_size;
    *cursor += column_size(row_size, num_envs);
    return rows;
}

bool slots_locate(slot *slots, size_t count, uint8_t *base, const space *observation,
                  uint32_t num_envs, uint32_t first_env)
{
    for (size_t index = 0; index < count; index++) {
        slot *view = &slots[index];
        uint8_t *cursor = base + index * slot_size(observation, num_envs);
        view->observations = calloc(observation->leaf_count + 1, sizeof *view->observations);
        if (!view->observations) {
            return false;
        }
        for (size_t i = 0; i < observation->leaf_count; i++) {
            view->observations[i] =
                next_column(&cursor, observation->leaves[i].row_size, num_envs, first_env);
        }
        view->rewards = next_column(&cursor, sizeof(double), num_envs, first_env);
        view->terminated = next_column(&cursor, 1, num_envs, first_env);
        view->truncated = next_column(&cursor, 1, num_envs, first_env);
    }
    return true;
}

void slots_free(slot *slots, size_t count)
{
    for (size_t index = 0; index < count; index++) {
        free(slots[index].observations);
        slots[index] = (slot){0};
    }
}
