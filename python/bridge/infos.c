/* Batches infos as Gymnasium does: a column and a mask for each key, in order of first appearance.
 * A key whose values are all numbers of one kind never becomes a Python object per env. */
#include "bridge.h"

#include <endian.h>

typedef struct cell {
    uint32_t env;
    bool is_like_first; /* its value has the same header as the column's first */
    vecenv_bytes value;
} cell;

typedef struct column {
    vecenv_bytes key;
    PyObject *names; /* from names_for */
    cell *cells;
    size_t count;
    size_t capacity;
    /* If the first value ends in its numbers: their size, and the key and header before them.
     * Another env's entry that begins with the same bytes need not be parsed. */
    size_t numbers_size;
    vecenv_bytes pattern;
} column;

typedef struct table {
    column *columns;
    size_t count;
    size_t capacity;
    size_t likely; /* envs tend to give the same keys in the same order */
    uint32_t num_envs;
    int depth;
    /* A dict from each key to its column's index. Equal keys, such as 1 and 1.0, may be encoded
     * differently. */
    PyObject *places;
} table;

/* The two keys as encoded strings. */
static const vecenv_bytes final_obs_key = {(const uint8_t *)"\251final_obs", 10};
static const vecenv_bytes final_info_key = {(const uint8_t *)"\252final_info", 11};

static bool same_bytes(vecenv_bytes a, vecenv_bytes b)
{
    return a.size == b.size && memcmp(a.data, b.data, a.size) == 0;
}

/* Returns the items with room for one more, or NULL. */
static void *make_room(void *items, size_t count, size_t *capacity, size_t item_size)
{
    enum { LEAST = 32 };
    if (count < *capacity) {
        return items;
    }
    void *larger = realloc(items, (2 * count + LEAST) * item_size);
    if (larger) {
        *capacity = 2 * count + LEAST;
    } else {
        PyErr_NoMemory();
    }
    return larger;
}

static bool set_new(PyObject *dict, PyObject *key, PyObject *value)
{
    bool is_set = value && PyDict_SetItem(dict, key, value) == 0;
    release(value);
    return is_set;
}

/* Returns a tuple of the key and its mask's key. The same few come at every step. */
static PyObject *names_for(vecenv_bytes encoded)
{
    enum { SLOTS = 127, LONGEST = 47 };
    static struct {
        PyObject *names;
        uint8_t size; /* 0 for a key that is not to be used again */
        uint8_t bytes[LONGEST];
    } recent[SLOTS];
    size_t hash = 0;
    for (size_t i = 0; i < encoded.size && i < LONGEST; i++) {
        hash = hash * 31 + encoded.data[i];
    }
    size_t at = hash % SLOTS;
    if (same_bytes(encoded, (vecenv_bytes){recent[at].bytes, recent[at].size})) {
        return new_reference(recent[at].names);
    }
    PyObject *key = decode(encoded);
    PyObject *text = key ? PyObject_Format(key, NULL) : NULL;
    PyObject *names = text ? Py_BuildValue("ON", key, PyUnicode_FromFormat("_%U", text)) : NULL;
    bool is_kept = names && PyUnicode_CheckExact(key) && encoded.size <= LONGEST;
    release(key);
    release(text);
    PyObject *old = recent[at].names;
    recent[at].names = new_reference(names);
    recent[at].size = is_kept ? (uint8_t)encoded.size : 0;
    memcpy(recent[at].bytes, encoded.data, recent[at].size);
    release(old);
    return names;
}

static column *add_column(table *self, vecenv_bytes key, PyObject *names)
{
    column *columns = make_room(self->columns, self->count, &self->capacity, sizeof *columns);
    self->columns = columns ? columns : self->columns;
    if (!columns ||
        !set_new(self->places, PyTuple_GetItem(names, 0), PyLong_FromSize_t(self->count))) {
        return NULL;
    }
    columns[self->count] = (column){.key = key, .names = new_reference(names)};
    return &columns[self->count++];
}

static column *find_column(table *self, vecenv_bytes key)
{
    if (self->likely < self->count && same_bytes(self->columns[self->likely].key, key)) {
        return &self->columns[self->likely++];
    }
    self->places = self->places ? self->places : PyDict_New();
    PyObject *names = self->places ? names_for(key) : NULL;
    PyObject *place =
        names ? PyDict_GetItemWithError(self->places, PyTuple_GetItem(names, 0)) : NULL;
    column *found = NULL;
    if (place) {
        found = &self->columns[PyLong_AsSize_t(place)];
    } else if (!PyErr_Occurred()) {
        found = add_column(self, key, names);
    }
    release(names);
    self->likely = found ? (size_t)(found - self->columns) + 1 : 0;
    return found;
}

static vecenv_value token_of(const cell *own)
{
    vecenv_bytes in = own->value;
    vecenv_value token = {0};
    vecenv_read(&in, &token);
    return token;
}

static bool append_cell(column *own, cell next)
{
    cell *cells = make_room(own->cells, own->count, &own->capacity, sizeof *cells);
    if (cells) {
        own->cells = cells;
        cells[own->count++] = next;
    }
    return cells != NULL;
}

static bool add_cell(table *self, vecenv_bytes key, uint32_t env, vecenv_bytes value)
{
    column *own = find_column(self, key);
    if (!own || !append_cell(own, (cell){.env = env, .value = value})) {
        return false;
    }
    if (own->count == 1 && value.data == key.data + key.size) {
        vecenv_value first = token_of(own->cells);
        if (first.type == VECENV_ARRAY || first.type == VECENV_SCALAR) {
            own->numbers_size = first.size;
        } else if (first.type == VECENV_REAL && value.size == 1 + sizeof(double)) {
            own->numbers_size = sizeof(double);
        }
        own->pattern = (vecenv_bytes){key.data, key.size + value.size - own->numbers_size};
    }
    return true;
}

/* Returns the likely column if the map goes on with its pattern. */
static column *match_pattern(table *self, vecenv_bytes map)
{
    self->likely = self->likely < self->count ? self->likely : 0;
    column *own = self->count > 0 ? &self->columns[self->likely] : NULL;
    bool is_match = own && own->numbers_size > 0 &&
                    map.size >= own->pattern.size + own->numbers_size &&
                    memcmp(map.data, own->pattern.data, own->pattern.size) == 0;
    self->likely += is_match;
    return is_match ? own : NULL;
}

static bool add_map(table *self, uint32_t env, vecenv_bytes map)
{
    vecenv_value header;
    bool is_good = true;
    if (!vecenv_read(&map, &header) || header.type != VECENV_MAP) {
        return true;
    }
    for (vecenv_bytes key, value; is_good;) {
        column *own = match_pattern(self, map);
        if (own) {
            size_t size = own->pattern.size + own->numbers_size;
            value = (vecenv_bytes){map.data + own->key.size, size - own->key.size};
            map = (vecenv_bytes){map.data + size, map.size - size};
            is_good = append_cell(own, (cell){env, true, value});
        } else if (vecenv_take(&map, &key) && vecenv_take(&map, &value)) {
            is_good = add_cell(self, key, env, value);
        } else {
            break;
        }
    }
    return is_good;
}

/* Restates a number as an array token. False for what Gymnasium keeps in an object array, which
 * includes a lone numpy.bool_. */
static bool as_numbers(vecenv_value *token, int64_t *storage)
{
    switch (token->type) {
    case VECENV_BOOLEAN:
        *(uint8_t *)storage = token->integer != 0;
        token->dtype = VECENV_BOOL;
        break;
    case VECENV_INTEGER:
        *storage = token->integer;
        token->dtype = VECENV_INT64;
        break;
    case VECENV_REAL:
        memcpy(storage, &token->real, sizeof token->real);
        token->dtype = VECENV_FLOAT64;
        break;
    default:
        return token->type == VECENV_ARRAY ||
               (token->type == VECENV_SCALAR && token->dtype != VECENV_BOOL);
    }
    token->data = storage;
    token->size = token->dtype == VECENV_BOOL ? 1 : sizeof *storage;
    token->ndim = 0;
    return true;
}

/* The Python function that makes a column of values which differ in type or shape. */
static PyObject *merge_mixed;

EXPORT PyObject *bridge_set_info_merger(PyObject *function)
{
    merge_mixed = new_reference(function);
    return new_reference(Py_None);
}

static PyObject *build_mixed(const table *self, const column *own)
{
    PyObject *cells = PyList_New((Py_ssize_t)own->count);
    for (size_t i = 0; cells && i < own->count; i++) {
        cells =
            put_item(cells, i, Py_BuildValue("IN", own->cells[i].env, decode(own->cells[i].value)));
    }
    return cells ? PyObject_CallFunction(merge_mixed, "NI", cells, self->num_envs) : NULL;
}

static bool has_every_env(const table *self, const column *own)
{
    bool all = own->count == self->num_envs;
    for (size_t i = 0; all && i < own->count; i++) {
        all = own->cells[i].env == i;
    }
    return all;
}

static void copy_numbers(const column *own, const cell *from, const vecenv_value *first, void *rows)
{
    size_t size = own->numbers_size;
    const uint8_t *numbers = from->value.data + from->value.size - size;
    uint64_t word;
    if (size == sizeof word) {
        memcpy(&word, numbers, sizeof word);
        /* MessagePack's own floats are big-endian. */
        ((uint64_t *)rows)[from->env] = first->type == VECENV_REAL ? be64toh(word) : word;
    } else {
        memcpy((char *)rows + from->env * size, numbers, size);
    }
}

static PyObject *build_numbers(const table *self, const column *own, const vecenv_value *first)
{
    void *data;
    PyObject *array = array_new(self->num_envs, first->ndim, first->shape, first->dtype, &data);
    if (array && !has_every_env(self, own)) {
        memset(data, 0, self->num_envs * first->size);
    }
    for (size_t i = 0; array && i < own->count; i++) {
        if (own->cells[i].is_like_first) {
            copy_numbers(own, &own->cells[i], first, data);
            continue;
        }
        int64_t storage;
        vecenv_value token = token_of(&own->cells[i]);
        if (!as_numbers(&token, &storage) || token.dtype != first->dtype ||
            token.ndim != first->ndim ||
            memcmp(token.shape, first->shape, token.ndim * sizeof token.shape[0]) != 0) {
            release(array);
            return build_mixed(self, own);
        }
        memcpy((char *)data + own->cells[i].env * token.size, token.data, token.size);
    }
    return array;
}

static PyObject *build_objects(const table *self, const column *own)
{
    PyObject *array = object_array_new(self->num_envs);
    for (size_t i = 0; array && i < own->count; i++) {
        PyObject *item = decode(own->cells[i].value);
        PyObject *index = item ? PyLong_FromLong(own->cells[i].env) : NULL;
        if (!index || PyObject_SetItem(array, index, item) != 0) {
            release(array);
            array = NULL;
        }
        release(item);
        release(index);
    }
    return array;
}

static PyObject *build_dict(table *self, bool is_filled);

static PyObject *build_nested(const table *self, const column *own)
{
    for (size_t i = 0; i < own->count; i++) {
        if (token_of(&own->cells[i]).type != VECENV_MAP || self->depth >= MAX_VALUE_DEPTH) {
            return build_objects(self, own);
        }
    }
    table inner = {.num_envs = self->num_envs, .depth = self->depth + 1};
    bool is_filled = true;
    for (size_t i = 0; is_filled && i < own->count; i++) {
        is_filled = add_map(&inner, own->cells[i].env, own->cells[i].value);
    }
    return build_dict(&inner, is_filled);
}

static PyObject *build_column(const table *self, const column *own)
{
    int64_t storage;
    vecenv_value first = token_of(&own->cells[0]);
    if (same_bytes(own->key, final_obs_key)) {
        return build_objects(self, own);
    }
    if (first.type == VECENV_MAP) {
        return build_nested(self, own);
    }
    if (first.type == VECENV_OPAQUE) {
        return build_mixed(self, own);
    }
    return as_numbers(&first, &storage) ? build_numbers(self, own, &first)
                                        : build_objects(self, own);
}

static PyObject *build_mask(const table *self, const column *own)
{
    void *data;
    PyObject *mask = array_new(self->num_envs, 0, NULL, VECENV_BOOL, &data);
    if (mask) {
        memset(data, 0, self->num_envs);
    }
    for (size_t i = 0; mask && i < own->count; i++) {
        ((uint8_t *)data)[own->cells[i].env] = 1;
    }
    return mask;
}

static bool put_column(PyObject *dict, const table *self, const column *own)
{
    return set_new(dict, PyTuple_GetItem(own->names, 0), build_column(self, own)) &&
           set_new(dict, PyTuple_GetItem(own->names, 1), build_mask(self, own));
}

/* Frees the table. */
static PyObject *build_dict(table *self, bool is_filled)
{
    PyObject *dict = is_filled ? PyDict_New() : NULL;
    for (size_t i = 0; i < self->count; i++) {
        if (dict && !put_column(dict, self, &self->columns[i])) {
            release(dict);
            dict = NULL;
        }
        free(self->columns[i].cells);
        release(self->columns[i].names);
    }
    release(self->places);
    free(self->columns);
    return dict;
}

PyObject *merge_infos(const vecenv_result *result, uint32_t num_envs)
{
    table self = {.num_envs = num_envs};
    const vecenv_bytes *finals = result->final_observations ? result->final_infos : NULL;
    bool is_filled = true;
    for (uint32_t env = 0; (finals || result->infos) && is_filled && env < num_envs; env++) {
        if (finals && finals[env].size > 0) {
            is_filled = add_cell(&self, final_info_key, env, finals[env]) &&
                        add_cell(&self, final_obs_key, env, result->final_observations[env]);
        }
        if (is_filled && result->infos && result->infos[env].size > 0) {
            is_filled = add_map(&self, env, result->infos[env]);
        }
    }
    return build_dict(&self, is_filled);
}
