/* The kernel: loops over plain arrays, which know nothing of episodes.
 *
 * backend.py has the twin of each loop, and says what it computes. Every argument is checked here.
 * An index is checked where it is used, since another thread may write to it meanwhile.
 */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/random/bitgen.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

/* kernel.py refuses a build with another number. Raise both when a loop's arguments change. */
#define INTERFACE 8

#if defined(__GNUC__)
#define PREFETCH(address) __builtin_prefetch(address)
#define INLINE inline __attribute__((always_inline))
#else
#define PREFETCH(address) ((void)(address))
#define INLINE inline
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum {
    LINE_BYTES = 64,
    /* Taking the GIL back can cost 5 ms while another thread runs, so short loops keep it. */
    LEAST_BYTES_WITHOUT_GIL = 1 << 17,
};

typedef PyArrayObject Array;
typedef npy_intp Size;

/* ---- Arguments ---- */

static int require(int condition, const char *what) {
    if (!condition && !PyErr_Occurred())
        PyErr_Format(PyExc_ValueError, "The kernel needs %s.", what);
    return condition;
}

static int is_number(int type) { return PyTypeNum_ISNUMBER(type) && !PyTypeNum_ISCOMPLEX(type); }

/* `object` if it is a plain array of this type; NPY_NOTYPE stands for any real number. */
static Array *checked(PyObject *object, int type) {
    Array *array = (Array *)object;
    int is_plain = PyArray_Check(object) && PyArray_ISCARRAY_RO(array);
    int found = is_plain ? PyArray_TYPE(array) : NPY_NOTYPE;
    int fits = is_number(found) &&
               (type == NPY_NOTYPE || found == type || PyArray_EquivTypenums(found, type));
    return require(fits, "C-contiguous, aligned arrays of the right dtypes") ? array : NULL;
}

/* Converters for PyArg_ParseTuple. */
static int numbers(PyObject *x, void *to) { return !!(*(Array **)to = checked(x, NPY_NOTYPE)); }
static int indices(PyObject *x, void *to) { return !!(*(Array **)to = checked(x, NPY_INT64)); }
static int doubles(PyObject *x, void *to) { return !!(*(Array **)to = checked(x, NPY_FLOAT64)); }
static int indices_or_none(PyObject *x, void *to) { return x == Py_None || indices(x, to); }
static int reward_slab(PyObject *x, void *to) {
    Array *slab = *(Array **)to = checked(x, NPY_FLOAT32);
    return slab && require(PyArray_NDIM(slab) == 2 && PyArray_DIM(slab, 1) == 2, "two columns");
}

static Size size_of(Array *array) {
    Size size = 1;
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) size *= PyArray_DIM(array, axis);
    return size;
}

static Array *shaped_like(Array *other, int type) {
    return (Array *)PyArray_SimpleNew(PyArray_NDIM(other), PyArray_DIMS(other), type);
}

static PyThreadState *release_gil(double bytes) {
    return bytes < LEAST_BYTES_WITHOUT_GIL ? NULL : PyEval_SaveThread();
}

static void take_gil(PyThreadState *state, int in_bounds) {
    if (state) PyEval_RestoreThread(state);
    if (!in_bounds)
        PyErr_SetString(PyExc_IndexError, "The kernel was given an index out of bounds.");
}

/* A loop's two results, or NULL after an error. */
static PyObject *both(Array *first, Array *second) {
    PyObject *result = PyErr_Occurred() ? NULL : PyTuple_Pack(2, first, second);
    Py_XDECREF(first);
    Py_XDECREF(second);
    return result;
}

static INLINE int64_t load(const int64_t *index) { return *(const volatile int64_t *)index; }
static INLINE int is_below(int64_t index, Size limit) { return (uint64_t)index < (uint64_t)limit; }

/* ---- gather, pack and compare ---- */

typedef enum { GATHER, PACK, COMPARE } Work;

enum {
    ROWS_A_ROUND = 16,
    ROUNDS_A_SWEEP = 2,
    BURSTS_A_ROUND = 8,
    PREFETCHED_BYTES = 384, /* Past these, the processor sees by itself that a row goes on. */
};

/* One line of the list of copies. Columns count values, not bytes. */
typedef struct {
    int64_t rows, slab, start, stop, array, array_start;
} Line;

/* Columns of a slab at scattered rows, and the same values in consecutive rows of an array. */
typedef struct Copy {
    char *slab, *array; /* At the first column. */
    const int64_t *rows;
    Size count, slab_rows, slab_stride, array_stride;
    Size bytes;  /* Of one row in the array. */
    int narrows; /* From float64 to float32. */
    Size a_round, done;
    /* A leader prefetches for itself and for the copies of its neighbours in a row. */
    struct Copy *next_leader;
    Size prefetched_bytes, prefetched;
} Copy;

/* A call of memmove costs more than a small leaf's copy, so that goes in pieces of a fixed size,
 * of which the last may overlap the one before. A `piece` of 0 is for any other copy. */
static INLINE void move(char *to, const char *from, Size bytes, const int piece) {
    for (Size at = 0; piece && at < bytes - piece; at += piece) memmove(to + at, from + at, piece);
    Size last = piece ? bytes - piece : 0;
    memmove(to + last, from + last, piece ? piece : bytes);
}

static INLINE int move_rows(const Copy *given, Size stop, Size bytes, const int piece, int packs) {
    const Copy copy = *given;
    char *array = copy.array + copy.done * copy.array_stride;
    for (Size number = copy.done; number < stop; number++, array += copy.array_stride) {
        int64_t row = load(copy.rows + number);
        if (!is_below(row, copy.slab_rows)) {
            if (packs || row != -1) return 0;
            memset(array, 0, bytes);
            continue;
        }
        char *slab = copy.slab + row * copy.slab_stride;
        if (packs) {
            move(slab, array, bytes, piece);
        } else if (!piece && copy.narrows) {
            for (Size i = 0; i < bytes / 4; i++) ((float *)array)[i] = (float)((double *)slab)[i];
        } else {
            move(array, slab, bytes, piece);
        }
    }
    return 1;
}

/* The compiler makes a loop of its own for each of these sizes. */
static INLINE int copy_round(Copy *copy, int packs) {
    Size bytes = copy->bytes, stop = MIN(copy->count, copy->done + copy->a_round);
    /* A new array is not in the cache either, and the processor follows only a few at once. */
    Size coming = MIN(copy->a_round * copy->array_stride, 32 * LINE_BYTES);
    uintptr_t next = (uintptr_t)copy->array + stop * copy->array_stride + 2 * LINE_BYTES;
    for (Size at = 0; !packs && at < coming; at += LINE_BYTES) PREFETCH((void *)(next + at));
    int in_bounds = copy->narrows || bytes > 512 ? move_rows(copy, stop, bytes, 0, packs)
                    : bytes >= 16                ? move_rows(copy, stop, bytes, 16, packs)
                    : bytes >= 8                 ? move_rows(copy, stop, bytes, 8, packs)
                    : bytes == 4                 ? move_rows(copy, stop, 4, 4, packs)
                                                 : move_rows(copy, stop, bytes, 1, packs);
    copy->done = stop;
    return in_bounds;
}

static INLINE void prefetch_rows(const Copy *copy, Size start, Size stop, Size bytes) {
    for (Size number = start; number < MIN(stop, copy->count); number++) {
        int64_t row = load(copy->rows + number);
        if (!is_below(row, copy->slab_rows)) continue;
        const char *first = copy->slab + row * copy->slab_stride;
        for (Size at = 0; at < bytes - 1; at += LINE_BYTES) PREFETCH(first + at);
        PREFETCH(first + bytes - 1);
    }
}

/* All copies advance together, a few rows in a round, so that each row comes from memory once.
 * A random row first misses the address translation, and those misses overlap only in a tight
 * loop: so a sweep touches the first byte of many coming rows. The rest of the next round's rows
 * is asked for in bursts between the copies, which keeps the memory busy. */
static INLINE int run_copies(Copy *copies, Size count, const int packs) {
    Size fewest = NPY_MAX_INTP, burst = (count - 1) / BURSTS_A_ROUND + 1;
    for (Size i = 0; i < count; i++) fewest = MIN(fewest, copies[i].count);
    Size rounds = count ? (fewest - 1) / ROWS_A_ROUND + 1 : 0;
    for (Size i = 0; i < count; i++) copies[i].a_round = (copies[i].count - 1) / rounds + 1;
    Copy *leaders = copies; /* The first copy always is one. */
    for (Size round = 0; round < rounds; round++) {
        for (Copy *leader = round % ROUNDS_A_SWEEP ? NULL : leaders; leader;
             leader = leader->next_leader) {
            Size sweep = ROUNDS_A_SWEEP * leader->a_round;
            prefetch_rows(leader, round ? leader->done + sweep : 0, leader->done + 2 * sweep, 1);
        }
        for (Size first = 0, bursts = 1; first < count; first += burst, bursts++) {
            Size stop = MIN(first + burst, count), due = stop == count ? BURSTS_A_ROUND : bursts;
            for (Copy *leader = leaders; leader; leader = leader->next_leader) {
                Size until = (round + 1) * leader->a_round + leader->a_round * due / BURSTS_A_ROUND;
                prefetch_rows(leader, leader->prefetched, until, leader->prefetched_bytes);
                leader->prefetched = until;
            }
            for (Size i = first; i < stop; i++)
                if (!copy_round(&copies[i], packs)) return 0;
        }
    }
    return 1;
}

/* Clears `*is_equal` if an array has other bytes than its rows. */
static int compare_rows(const Copy *copies, Size count, int *is_equal) {
    for (const Copy *copy = copies; copy < copies + count; copy++)
        for (Size number = 0; number < copy->count; number++) {
            int64_t row = load(copy->rows + number);
            if (!is_below(row, copy->slab_rows)) return 0;
            *is_equal &= !memcmp(copy->slab + row * copy->slab_stride,
                                 copy->array + number * copy->array_stride, copy->bytes);
        }
    return 1;
}

static Array *item(PyObject *arrays, int64_t index, int type) {
    if (!require(is_below(index, PyTuple_GET_SIZE(arrays)), "copies of given arrays")) return NULL;
    return checked(PyTuple_GET_ITEM(arrays, index), type);
}

/* A copy of nothing has 0 bytes. */
static int describe_copy(Copy *copy, Line line, Array *slab, Array *rows, Array *array, int packs) {
    *copy = (Copy){0};
    if (!slab || !rows || !array ||
        !require(PyArray_NDIM(slab) == 2 && PyArray_NDIM(array) >= PyArray_NDIM(rows), "rows") ||
        !require(PyArray_ISWRITEABLE(packs ? slab : array), "a writable target"))
        return 0;
    Size count = 1, array_width = 1, width = PyArray_DIM(slab, 1);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        *(axis < PyArray_NDIM(rows) ? &count : &array_width) *= PyArray_DIM(array, axis);
    int from = PyArray_TYPE(slab), to = PyArray_TYPE(array);
    int narrows = !packs && from == NPY_FLOAT64 && to == NPY_FLOAT32;
    if (!require(packs ? count <= size_of(rows) : count == size_of(rows), "a row for each value") ||
        !require(from == to || narrows || PyArray_EquivTypenums(from, to), "copies of one dtype") ||
        !require(0 <= line.start && line.start <= line.stop && line.stop <= width &&
                     0 <= line.array_start &&
                     line.stop - line.start <= array_width - line.array_start,
                 "columns within their arrays"))
        return 0;
    Size in_slab = PyArray_ITEMSIZE(slab), in_array = PyArray_ITEMSIZE(array);
    if (count)
        *copy = (Copy){
            .slab = PyArray_BYTES(slab) + line.start * in_slab,
            .array = PyArray_BYTES(array) + line.array_start * in_array,
            .rows = PyArray_DATA(rows),
            .count = count,
            .slab_rows = PyArray_DIM(slab, 0),
            .slab_stride = width * in_slab,
            .array_stride = array_width * in_array,
            .bytes = (line.stop - line.start) * in_array,
            .narrows = narrows,
            .prefetched_bytes = MIN((line.stop - line.start) * in_slab, PREFETCHED_BYTES),
        };
    return 1;
}

/* Sets an error if it fails. Otherwise only a comparison that finds a difference gives 0. */
static int copy_rows(PyObject *slabs, PyObject *rows, PyObject *arrays, Array *lines, Work work) {
    if (!require(PyArray_NDIM(lines) == 2 && PyArray_DIM(lines, 1) == 6, "six numbers a copy"))
        return 0;
    int is_equal = 1;
    Copy *copies = PyMem_New(Copy, PyArray_DIM(lines, 0) + 1), *leader = NULL;
    if (!copies) PyErr_NoMemory();
    Size count = 0, number = 0;
    int64_t leaders_slab = -1;
    double bytes = 0;
    for (; copies && number < PyArray_DIM(lines, 0); number++) {
        Line line = ((Line *)PyArray_DATA(lines))[number];
        Copy *copy = &copies[count];
        if (!describe_copy(copy, line, item(slabs, line.slab, NPY_NOTYPE),
                           item(rows, line.rows, NPY_INT64), item(arrays, line.array, NPY_NOTYPE),
                           work != GATHER))
            break;
        if (!copy->bytes) continue;
        count++, bytes += (double)copy->bytes * copy->count;
        int is_beside = leader && leader->rows == copy->rows && leaders_slab == line.slab;
        Size gap = is_beside ? copy->slab - leader->slab : -1;
        if (0 <= gap && gap + copy->prefetched_bytes <= PREFETCHED_BYTES) {
            leader->prefetched_bytes = MAX(leader->prefetched_bytes, gap + copy->prefetched_bytes);
        } else {
            if (leader) leader->next_leader = copy;
            leader = copy, leaders_slab = line.slab;
        }
    }
    if (copies && number == PyArray_DIM(lines, 0)) {
        PyThreadState *state = release_gil(bytes);
        take_gil(state, work == GATHER ? run_copies(copies, count, 0)
                        : work == PACK ? run_copies(copies, count, 1)
                                       : compare_rows(copies, count, &is_equal));
    }
    PyMem_Free(copies);
    return is_equal;
}

/* For an output (which rows, columns, shape of a row, dtype), or an array to fill. */
static PyObject *new_output(PyObject *output, PyObject *rows) {
    if (output == Py_None || PyArray_Check(output)) return Py_NewRef(output);
    if (!require(PyTuple_Check(output) && PyTuple_GET_SIZE(output) == 4, "outputs")) return NULL;
    PyObject *shape = PyTuple_GET_ITEM(output, 2), *dtype = PyTuple_GET_ITEM(output, 3);
    Array *at = item(rows, PyLong_AsSsize_t(PyTuple_GET_ITEM(output, 0)), NPY_INT64);
    if (!at || !require(PyTuple_Check(shape) && PyArray_NDIM(at) + PyTuple_GET_SIZE(shape) <= 64 &&
                            PyArray_DescrCheck(dtype),
                        "an output's shape and dtype"))
        return NULL;
    Size axes[64];
    int rank = 0;
    for (; rank < PyArray_NDIM(at); rank++) axes[rank] = PyArray_DIM(at, rank);
    for (Size i = 0; i < PyTuple_GET_SIZE(shape); i++)
        if ((axes[rank++] = PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, i))) < 0)
            return require(0, "an output's shape and dtype"), NULL;
    return PyArray_Empty(rank, axes, (PyArray_Descr *)Py_NewRef(dtype), 0);
}

static PyObject *gather(PyObject *self, PyObject *arguments) {
    PyObject *slabs, *rows, *outputs;
    Array *lines;
    if (!PyArg_ParseTuple(arguments, "O!O!O!O&", &PyTuple_Type, &slabs, &PyTuple_Type, &rows,
                          &PyTuple_Type, &outputs, indices, &lines))
        return NULL;
    PyObject *arrays = PyTuple_New(PyTuple_GET_SIZE(outputs)), *made = arrays;
    for (Size i = 0; made && i < PyTuple_GET_SIZE(outputs); i++)
        PyTuple_SET_ITEM(arrays, i, made = new_output(PyTuple_GET_ITEM(outputs, i), rows));
    if (made) copy_rows(slabs, rows, arrays, lines, GATHER);
    PyObject *result = PyErr_Occurred() ? NULL : PySequence_List(arrays);
    Py_XDECREF(arrays);
    return result;
}

static PyObject *with_given_arrays(PyObject *arguments, Work work) {
    PyObject *slabs, *rows, *arrays;
    Array *lines;
    if (!PyArg_ParseTuple(arguments, "O!O!O!O&", &PyTuple_Type, &slabs, &PyTuple_Type, &rows,
                          &PyTuple_Type, &arrays, indices, &lines))
        return NULL;
    int is_equal = copy_rows(slabs, rows, arrays, lines, work);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_equal);
}

static PyObject *pack(PyObject *self, PyObject *given) { return with_given_arrays(given, PACK); }
static PyObject *equal(PyObject *self, PyObject *given) {
    return with_given_arrays(given, COMPARE);
}

/* ---- Rings ---- */

/* The rows after the rings' heads. With `moves`, the heads go there. */
static PyObject *next_heads(PyObject *arguments, int moves) {
    Array *counts, *heads, *tags, *row_tags, *successors, *given;
    long long size;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&LO&", indices, &counts, indices, &heads, indices,
                          &tags, indices, &row_tags, indices, &successors, &size, indices, &given) ||
        !require(PyArray_ISWRITEABLE(counts) && PyArray_ISWRITEABLE(heads) &&
                     size_of(counts) == size_of(heads) && size_of(tags) == size_of(heads),
                 "a writable count and head, and a tag, for each ring") ||
        !require(PyArray_ISWRITEABLE(row_tags) && PyArray_ISWRITEABLE(successors),
                 "writable tags and successors of the rows"))
        return NULL;
    uint64_t *row_tag = PyArray_DATA(row_tags), *successor = PyArray_DATA(successors);
    const uint64_t *tag = PyArray_DATA(tags);
    Size num_rows = MIN(size_of(row_tags), size_of(successors));
    Array *moved = shaped_like(given, NPY_INT64);
    if (!moved) return NULL;
    uint64_t *count = PyArray_DATA(counts), *head = PyArray_DATA(heads), *to = PyArray_DATA(moved);
    const int64_t *rings = PyArray_DATA(given);
    Size number = 0, wanted = size_of(given), num_rings = size_of(heads);
    for (; number < wanted; number++) {
        int64_t ring = load(rings + number);
        if (!is_below(ring, num_rings)) break;
        uint64_t first = (uint64_t)ring * (uint64_t)size, row = load((int64_t *)head + ring);
        if (!is_below(row, num_rows)) break;
        to[number] = row + 1 == first + size ? first : row + 1;
        if (!moves) continue;
        head[ring] = successor[row] = to[number];
        row_tag[row] = tag[ring];
        count[ring]++;
    }
    take_gil(NULL, number == wanted);
    if (PyErr_Occurred()) Py_CLEAR(moved);
    return (PyObject *)moved;
}

static PyObject *advance(PyObject *self, PyObject *arguments) { return next_heads(arguments, 1); }

/* `pack` and `advance` in one call, so that no signal handler runs between them. */
static PyObject *append(PyObject *self, PyObject *arguments) {
    PyObject *rings, *slabs, *heads, *arrays;
    Array *lines;
    if (!PyArg_ParseTuple(arguments, "O!O!OO!O&", &PyTuple_Type, &rings, &PyTuple_Type, &slabs,
                          &heads, &PyTuple_Type, &arrays, indices, &lines))
        return NULL;
    PyObject *rows = Py_BuildValue("ON", heads, next_heads(rings, 0));
    if (rows) copy_rows(slabs, rows, arrays, lines, PACK);
    Py_XDECREF(rows);
    return PyErr_Occurred() ? NULL : next_heads(rings, 1);
}

/* ---- Queues of items for the rings ---- */

enum { PLAIN, PAUSES, SKIPPED };  /* An item's role. */
enum { EMPTIED, PAUSED, BROKEN }; /* Why a queue stopped. */
enum { ITEMS_AT_ONCE = 32, CACHED_BYTES = 1 << 20 };

typedef struct {
    Copy copy;
    int closes;       /* It fills the new head, and not the old one. */
    const char *ends; /* For a start: the array with which the item before must have ended. */
} Part;

typedef struct {
    Part *parts;
    Size num_parts, num_items, size;
    const int64_t *order;
    const uint8_t *roles;
    uint64_t *row_tags, *successors;
} Feed;

static INLINE void pack_sized(const Copy *copy, const int64_t *items, const int64_t *rows,
                              Size count, Size bytes, const int piece) {
    const Copy own = *copy;
    for (Size i = 0; i < count; i++)
        move(own.slab + rows[i] * own.slab_stride, own.array + items[i] * own.array_stride, bytes,
             piece);
}

static INLINE void pack_items(const Copy *copy, const int64_t *items, const int64_t *rows, Size count) {
    Size bytes = copy->bytes;
    bytes > 512   ? pack_sized(copy, items, rows, count, bytes, 0)
    : bytes >= 16 ? pack_sized(copy, items, rows, count, bytes, 16)
    : bytes >= 8  ? pack_sized(copy, items, rows, count, bytes, 8)
    : bytes == 4  ? pack_sized(copy, items, rows, count, 4, 4)
                  : pack_sized(copy, items, rows, count, bytes, 1);
}

/* How many of the items start where the one before ended. Before the first is the head. */
static Size count_linked(const Part *part, const int64_t *items, Size count, int64_t head,
                         int is_fresh) {
    const Copy copy = part->copy;
    const char *end = copy.slab + head * copy.slab_stride;
    for (Size i = 0; i < count; i++) {
        const char *start = copy.array + items[i] * copy.array_stride;
        if ((i || !is_fresh) && memcmp(start, end, copy.bytes)) return i;
        end = part->ends + items[i] * copy.array_stride;
    }
    return count;
}

/* One ring's queue, a few items at a time and part by part. Returns why it stopped, or -1. */
static int feed_ring(const Feed *feed, int64_t first_row, uint64_t tag, int64_t *at, int64_t stop,
                     int64_t *head, uint64_t *count, npy_bool *is_fresh) {
    int64_t items[ITEMS_AT_ONCE], rows[ITEMS_AT_ONCE + 1], next = load(at);
    rows[0] = load(head);
    if (next < 0 || rows[0] < first_row || rows[0] - first_row >= feed->size) return -1;
    while (next < stop) {
        Size taken = 0;
        int role = PLAIN;
        while (role == PLAIN && taken < MIN(ITEMS_AT_ONCE, stop - next)) {
            int64_t item = items[taken] = load(feed->order + next + taken);
            if (!is_below(item, feed->num_items)) return -1;
            if ((role = feed->roles[item]) == SKIPPED) break;
            rows[taken + 1] = rows[taken] + 1 - first_row < feed->size ? rows[taken] + 1 : first_row;
            taken++;
        }
        Size linked = taken;
        for (const Part *x = feed->parts; x < feed->parts + feed->num_parts; x++)
            if (x->ends) linked = count_linked(x, items, linked, rows[0], *is_fresh);
        /* Each item overwrites what the one before left in the head, so only the last closes. */
        for (int closes = 0; linked && closes < 2; closes++)
            for (const Part *x = feed->parts; x < feed->parts + feed->num_parts; x++) {
                if (x->closes != closes) continue;
                pack_items(&x->copy, items + closes * (linked - 1), rows + closes * linked,
                           closes ? 1 : linked);
            }
        for (Size i = 0; i < linked; i++)
            feed->row_tags[rows[i]] = tag, feed->successors[rows[i]] = rows[i + 1];
        *head = rows[0] = rows[linked], *count += linked, *is_fresh &= !linked;
        *at = next += linked + (linked == taken && role == SKIPPED);
        if (linked < taken) return BROKEN;
        if (role != PLAIN) return PAUSED;
    }
    return EMPTIED;
}

/* A ring's items lie far apart in their arrays, where the processor doesn't see them coming. So
 * arrays that fit in its cache are first read from end to end. Prefetches gain nothing here. */
static void warm_items(const Feed *feed) {
    for (const Part *x = feed->parts; x < feed->parts + feed->num_parts; x++) {
        Size bytes = x->closes ? 0 : feed->num_items * x->copy.array_stride;
        for (Size at = 0; at < bytes; at += LINE_BYTES) {
            (void)*(const volatile char *)(x->copy.array + at);
            if (x->ends) (void)*(const volatile char *)(x->ends + at);
        }
    }
}

static int bytes_of(PyObject *x, void *to) {
    Array *array = *(Array **)to = checked(x, NPY_NOTYPE);
    return array && require(PyArray_ITEMSIZE(array) == 1, "flags of one byte");
}

/* Returns the bytes of an item, or -1 after an error. */
static double describe_parts(Feed *feed, PyObject *slabs, PyObject *arrays, Array *lines,
                             Array *order, Size links, Size num_rows) {
    double bytes = 0;
    for (Size number = 0; number < PyArray_DIM(lines, 0); number++) {
        Line line = ((Line *)PyArray_DATA(lines))[number];
        Part *part = &feed->parts[feed->num_parts];
        Array *array = item(arrays, line.array, NPY_NOTYPE), *ends = NULL;
        if (!describe_copy(&part->copy, line, item(slabs, line.slab, NPY_NOTYPE), order, array, 1))
            return -1;
        if (!feed->num_items || line.start == line.stop) continue;
        if (line.array < links && !(ends = item(arrays, line.array + links, NPY_NOTYPE))) return -1;
        if (!require(part->copy.count == feed->num_items && part->copy.slab_rows >= num_rows &&
                         is_below(line.rows, 2) && !line.array_start,
                     "a value for each item, and a row in each slab") ||
            !require(!ends || PyArray_NBYTES(ends) == PyArray_NBYTES(array), "an end for each start"))
            return -1;
        part->closes = (int)line.rows, part->ends = ends ? PyArray_BYTES(ends) : NULL;
        feed->num_parts++, bytes += part->copy.bytes;
    }
    return bytes;
}

static PyObject *rings_that(int reason, const int8_t *reasons, Size count) {
    PyObject *rings = PyList_New(0);
    for (Size ring = 0; rings && ring < count; ring++) {
        if (reasons[ring] != reason) continue;
        PyObject *number = PyLong_FromSsize_t(ring);
        if (!number || PyList_Append(rings, number)) Py_CLEAR(rings);
        Py_XDECREF(number);
    }
    return rings;
}

static PyObject *append_queued(PyObject *self, PyObject *arguments) {
    Array *counts, *heads, *tags, *row_tags, *successors, *order, *roles, *at, *stops, *fresh, *lines;
    PyObject *slabs, *arrays;
    Py_ssize_t size, links;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&nO&O&O&O&O&O!O!O&n", indices, &counts, indices,
                          &heads, indices, &tags, indices, &row_tags, indices, &successors, &size,
                          indices, &order, bytes_of, &roles, indices, &at, indices, &stops,
                          bytes_of, &fresh, &PyTuple_Type, &slabs, &PyTuple_Type, &arrays, indices,
                          &lines, &links))
        return NULL;
    Size num_rings = size_of(heads), num_items = size_of(order), ring = 0;
    Array *by_ring[] = {counts, heads, tags, at, stops, fresh};
    for (int i = 0; i < 6; i++)
        if (!require(PyArray_ISWRITEABLE(by_ring[i]) && size_of(by_ring[i]) == num_rings,
                     "a writable state for each ring"))
            return NULL;
    Size num_rows = MIN(size_of(row_tags), size_of(successors));
    if (!require(PyArray_ISWRITEABLE(row_tags) && PyArray_ISWRITEABLE(successors) && size > 0 &&
                     num_rings <= num_rows / size,
                 "writable tags and successors of the rows") ||
        !require(PyArray_NDIM(order) == 1 && size_of(roles) == num_items, "a role for each item") ||
        !require(is_below(links, PyTuple_GET_SIZE(arrays) / 2 + 1), "an end for each start") ||
        !require(PyArray_NDIM(lines) == 2 && PyArray_DIM(lines, 1) == 6, "six numbers a copy"))
        return NULL;
    Feed feed = {PyMem_New(Part, PyArray_DIM(lines, 0) + 1), 0, num_items, size,
                 PyArray_DATA(order), PyArray_DATA(roles), PyArray_DATA(row_tags),
                 PyArray_DATA(successors)};
    int8_t *reasons = PyMem_Calloc(num_rings + 1, 1);
    double bytes = -1, waiting = 0;
    if (feed.parts && reasons)
        bytes = describe_parts(&feed, slabs, arrays, lines, order, links, num_rings * size);
    else
        PyErr_NoMemory();
    if (bytes >= 0) {
        int64_t *firsts = PyArray_DATA(at), *ends = PyArray_DATA(stops), *head = PyArray_DATA(heads);
        uint64_t *tag = PyArray_DATA(tags), *count = PyArray_DATA(counts);
        npy_bool *is_fresh = PyArray_DATA(fresh);
        for (Size i = 0; i < num_rings; i++) waiting += (double)ends[i] - (double)firsts[i];
        PyThreadState *state = release_gil(bytes * waiting);
        if (2 * waiting > num_items && bytes * num_items < CACHED_BYTES) warm_items(&feed);
        for (; ring < num_rings; ring++) {
            int64_t stop = load(ends + ring);
            if (!is_below(stop, num_items + 1)) break;
            reasons[ring] = (int8_t)feed_ring(&feed, ring * size, tag[ring], firsts + ring, stop,
                                              head + ring, count + ring, is_fresh + ring);
            if (reasons[ring] < 0) break;
        }
        take_gil(state, ring == num_rings);
    }
    PyObject *paused = PyErr_Occurred() ? NULL : rings_that(PAUSED, reasons, num_rings);
    PyObject *broken = paused ? rings_that(BROKEN, reasons, num_rings) : NULL;
    PyMem_Free(feed.parts), PyMem_Free(reasons);
    return both((Array *)paused, (Array *)broken);
}

/* ---- A shifted copy of images ---- */

/* Pixel (y, x) comes from (y + down, x + right), or else from the nearest edge. */
static void shift_plane(char *to, const char *from, Size height, Size width, Size pixel, Size down,
                        Size right) {
    Size line = width * pixel, kept = (width - MAX(right, -right)) * pixel;
    Size skipped = MAX(right, 0) * pixel, indent = MAX(-right, 0) * pixel;
    Size first = MAX(-down, 0), lines = height - MAX(down, -down);
    /* One long copy moves all lines. What it brings into their ends is then overwritten. */
    const char *source = from + (first + down) * line;
    memmove(to + first * line + indent, source + skipped, (lines - 1) * line + kept);
    for (Size y = 0; right && y < lines; y++) {
        char *end = to + (first + y) * line + (right > 0 ? kept : 0);
        const char *edge = source + y * line + (right > 0 ? line - pixel : 0);
        for (Size at = 0; at < line - kept; at += pixel) {
            if (pixel == 3)
                memmove(end + at, edge, 3);
            else
                for (Size i = 0; i < pixel; i++) end[at + i] = edge[i];
        }
    }
    for (Size y = 0; y < first; y++) memmove(to + y * line, to + first * line, line);
    for (Size y = first + lines; y < height; y++) memmove(to + y * line, to + (y - 1) * line, line);
}

static PyObject *shift(PyObject *self, PyObject *arguments) {
    Array *images, *offsets, *rows;
    if (!PyArg_ParseTuple(arguments, "O&O&O&", numbers, &images, indices, &offsets, indices,
                          &rows) ||
        !require(PyArray_NDIM(images) == 5 && PyArray_NDIM(rows) == 2 &&
                     size_of(offsets) == 2 * PyArray_DIM(rows, 0),
                 "images, and offsets for each sample"))
        return NULL;
    Size count = PyArray_DIM(rows, 0), each = PyArray_DIM(rows, 1), known = PyArray_DIM(images, 0);
    Size planes = PyArray_DIM(images, 1), height = PyArray_DIM(images, 2),
         width = PyArray_DIM(images, 3);
    if (!require(!each || planes <= NPY_MAX_INTP / each, "fewer planes")) return NULL;
    Size axes[] = {count, each * planes, height, width, PyArray_DIM(images, 4)};
    Array *out = (Array *)PyArray_SimpleNew(5, axes, PyArray_TYPE(images));
    if (!out || !size_of(out)) return (PyObject *)out;
    Size pixel = axes[4] * PyArray_ITEMSIZE(images), plane = height * width * pixel, done = 0;
    const int64_t *at = PyArray_DATA(rows), *by = PyArray_DATA(offsets);
    char *to = PyArray_BYTES(out), *from = PyArray_BYTES(images);
    PyThreadState *state = release_gil((double)PyArray_NBYTES(out));
    for (; done < count * each; done++) {
        int64_t row = load(at + done), down = load(by + done / each * 2),
                right = load(by + done / each * 2 + 1);
        if (row != -1 && !is_below(row, known)) break;
        down = MAX(MIN(down, height - 1), 1 - height),
        right = MAX(MIN(right, width - 1), 1 - width);
        for (Size number = 0; number < planes; number++, to += plane) {
            if (row == -1)
                memset(to, 0, plane);
            else
                shift_plane(to, from + (row * planes + number) * plane, height, width, pixel, down,
                            right);
        }
    }
    take_gil(state, done == count * each);
    if (PyErr_Occurred()) Py_CLEAR(out);
    return (PyObject *)out;
}

/* ---- An affine map ---- */

#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
#define ALSO_FOR_AVX2 __attribute__((target_clones("avx2", "default")))
#else
#define ALSO_FOR_AVX2
#endif

enum { REPEATED_TERMS = 512 };

#define DEFINE_AFFINE(name, type)                                                       \
    ALSO_FOR_AVX2 static void name(const type *values, Size size, const double *shifts, \
                                   const double *factors, Size width, float *out) {     \
        for (Size done = 0; done < size; done += width)                                 \
            for (Size i = 0, count = MIN(width, size - done); i < count; i++)           \
                out[done + i] = (float)((values[done + i] - shifts[i]) * factors[i]);   \
    }
DEFINE_AFFINE(map_floats, float)
DEFINE_AFFINE(map_doubles, double)

static PyObject *affine(PyObject *self, PyObject *arguments) {
    Array *values, *shift, *factor;
    if (!PyArg_ParseTuple(arguments, "O&O&O&", numbers, &values, doubles, &shift, doubles, &factor))
        return NULL;
    Size size = size_of(values), width = size_of(shift);
    int type = PyArray_TYPE(values);
    if (!require((type == NPY_FLOAT32 || type == NPY_FLOAT64) && size_of(factor) == width &&
                     (width ? size % width == 0 : !size),
                 "floats, and terms for each column"))
        return NULL;
    Array *out = shaped_like(values, NPY_FLOAT32);
    if (!out || !size) return (PyObject *)out;
    const double *shifts = PyArray_DATA(shift), *factors = PyArray_DATA(factor);
    /* Short rows are taken many at once, since a short loop gains nothing from vector units. */
    double repeated[2][REPEATED_TERMS];
    if (2 * width <= REPEATED_TERMS && size > 4 * REPEATED_TERMS) {
        Size length = REPEATED_TERMS / width * width;
        for (Size i = 0, column = 0; i < length; i++, column = column + 1 < width ? column + 1 : 0)
            repeated[0][i] = shifts[column], repeated[1][i] = factors[column];
        shifts = repeated[0], factors = repeated[1], width = length;
    }
    void *given = PyArray_DATA(values);
    PyThreadState *state = release_gil((double)size * sizeof(float));
    if (type == NPY_FLOAT32)
        map_floats(given, size, shifts, factors, width, PyArray_DATA(out));
    else
        map_doubles(given, size, shifts, factors, width, PyArray_DATA(out));
    take_gil(state, 1);
    return (PyObject *)out;
}

/* ---- Discounted sums ---- */

typedef struct {
    float reward, discount;
} Pair;

enum { FOLDED_AHEAD = 16 };

/* Columns of another slab, which are summed as the reward is. */
typedef struct {
    const char *first; /* The first column of row 0. */
    Size stride, width;
    int type;
    float *sums;
} Summed;

static INLINE double value_at(const char *row, Size column, int type) {
    switch (type) {
#define READ(number, c_type) \
    case number:             \
        return (double)((const c_type *)row)[column];
        READ(NPY_FLOAT, float) READ(NPY_DOUBLE, double) READ(NPY_BOOL, npy_bool)
        READ(NPY_BYTE, npy_byte) READ(NPY_UBYTE, npy_ubyte) READ(NPY_SHORT, npy_short)
        READ(NPY_USHORT, npy_ushort) READ(NPY_INT, npy_int) READ(NPY_UINT, npy_uint)
        READ(NPY_LONG, npy_long) READ(NPY_ULONG, npy_ulong) READ(NPY_LONGLONG, npy_longlong)
        READ(NPY_ULONGLONG, npy_ulonglong)
    }
    return NAN;
}

typedef struct {
    const Pair *pairs;
    const int64_t *successors; /* NULL: a row is followed by the next. */
    Size num_rows;
    double gamma;
} Steps;

/* The discounted sum of one column over so many steps. Its discount goes to `*discount`. */
static INLINE int fold_column(Steps steps, int64_t row, int64_t terms, const char *first,
                              Size stride, Size column, int type, float *sum, float *discount) {
    double total = value_at(first + row * stride, column, type), left = steps.pairs[row].discount;
    for (int64_t term = 1; term < terms; term++) {
        row = steps.successors ? load(steps.successors + row) : row + 1;
        if (!is_below(row, steps.num_rows)) return 0;
        double weight = left * steps.gamma;
        total += weight * value_at(first + row * stride, column, type);
        left = weight * steps.pairs[row].discount;
    }
    *sum = (float)total, *discount = (float)left;
    return 1;
}

static int fold_rows(Steps steps, const int64_t *rows, const int64_t *counts, Size count,
                     float *rewards, float *discounts, const Summed *summed, Size num_summed) {
    for (Size number = -FOLDED_AHEAD; number < count; number++) {
        int64_t coming = number + FOLDED_AHEAD < count ? load(rows + number + FOLDED_AHEAD) : -1;
        if (is_below(coming, steps.num_rows)) {
            Size later = MIN(coming + 4, steps.num_rows - 1);
            PREFETCH(steps.pairs + coming), PREFETCH(steps.pairs + later);
            if (steps.successors)
                PREFETCH(steps.successors + coming), PREFETCH(steps.successors + later);
            for (const Summed *x = summed; x < summed + num_summed; x++)
                PREFETCH(x->first + coming * x->stride), PREFETCH(x->first + later * x->stride);
        }
        if (number < 0) continue;
        int64_t row = load(rows + number), terms = load(counts + number);
        /* More terms than rows would mean a circle of successors, which could run for years. */
        if (!is_below(row, steps.num_rows) || terms > steps.num_rows ||
            !fold_column(steps, row, terms, (const char *)steps.pairs, sizeof(Pair), 0, NPY_FLOAT,
                         rewards + number, discounts + number))
            return 0;
        for (const Summed *x = summed; x < summed + num_summed; x++)
            for (Size column = 0; column < x->width; column++) {
                float *sum = x->sums + number * x->width + column, unused;
                /* The compiler makes a loop of its own for the usual type. */
                if (!(x->type == NPY_FLOAT ? fold_column(steps, row, terms, x->first, x->stride,
                                                         column, NPY_FLOAT, sum, &unused)
                                           : fold_column(steps, row, terms, x->first, x->stride,
                                                         column, x->type, sum, &unused)))
                    return 0;
            }
    }
    return 1;
}

/* For an item (slab, first column, column after the last): the array of its sums. */
static PyObject *describe_sums(Summed *summed, PyObject *item, Size num_rows, Size count) {
    Array *slab;
    Py_ssize_t start, stop;
    if (!require(PyTuple_Check(item), "columns to sum") ||
        !PyArg_ParseTuple(item, "O&nn", numbers, &slab, &start, &stop) ||
        !require(PyArray_NDIM(slab) == 2 && PyArray_DIM(slab, 0) == num_rows && 0 <= start &&
                     start <= stop && stop <= PyArray_DIM(slab, 1) &&
                     PyArray_TYPE(slab) <= NPY_DOUBLE,
                 "columns to sum"))
        return NULL;
    Size axes[] = {count, stop - start}, itemsize = PyArray_ITEMSIZE(slab);
    Array *sums = (Array *)PyArray_SimpleNew(2, axes, NPY_FLOAT32);
    if (sums)
        *summed = (Summed){PyArray_BYTES(slab) + start * itemsize, PyArray_DIM(slab, 1) * itemsize,
                           stop - start, PyArray_TYPE(slab), PyArray_DATA(sums)};
    return (PyObject *)sums;
}

static PyObject *fold(PyObject *self, PyObject *arguments) {
    Array *slab, *rows, *counts, *successors = NULL;
    PyObject *items;
    double gamma;
    if (!PyArg_ParseTuple(arguments, "O&O&O&dO&O!", reward_slab, &slab, indices, &rows, indices,
                          &counts, &gamma, indices_or_none, &successors, &PyTuple_Type, &items))
        return NULL;
    Size num_rows = size_of(slab) / 2, count = size_of(rows), num_summed = PyTuple_GET_SIZE(items);
    if (!require(size_of(counts) == count, "steps for each row") ||
        !require(!successors || size_of(successors) == num_rows, "a successor for each row"))
        return NULL;
    Summed *summed = PyMem_New(Summed, num_summed + 1);
    PyObject *results = summed ? PyTuple_New(2 + num_summed) : PyErr_NoMemory(), *made = results;
    for (Size i = -2; made && i < num_summed; i++) {
        made = i < 0 ? (PyObject *)shaped_like(rows, NPY_FLOAT32)
                     : describe_sums(summed + i, PyTuple_GET_ITEM(items, i), num_rows, count);
        PyTuple_SET_ITEM(results, i + 2, made);
    }
    if (made) {
        Steps steps = {PyArray_DATA(slab), successors ? PyArray_DATA(successors) : NULL, num_rows,
                       gamma};
        float *rewards = PyArray_DATA((Array *)PyTuple_GET_ITEM(results, 0)),
              *discounts = PyArray_DATA((Array *)PyTuple_GET_ITEM(results, 1));
        PyThreadState *state = release_gil((double)count * LINE_BYTES);
        take_gil(state, fold_rows(steps, PyArray_DATA(rows), PyArray_DATA(counts), count, rewards,
                                  discounts, summed, num_summed));
    }
    PyMem_Free(summed);
    if (PyErr_Occurred()) Py_CLEAR(results);
    return results;
}

/* The sum from the run's first row. With `sums`, that from each of its rows goes there. */
static double sum_run(const Pair *run, int64_t length, double gamma, float *sums) {
    double sum = 0, squared = gamma * gamma, fourth = squared * squared;
    /* Four rewards at a time, since each step of the plain recurrence waits for the one before. */
    for (; !sums && fourth != 0 && length >= 4; length -= 4) {
        const Pair *p = run + length - 4;
        double first = p[0].reward + gamma * p[1].reward,
               second = p[2].reward + gamma * p[3].reward;
        sum = fourth * sum + (first + squared * second);
    }
    while (length--) {
        sum = run[length].reward + (gamma == 0 ? 0 : gamma * sum); /* 0 * NaN would be NaN. */
        if (sums) sums[length] = (float)sum;
    }
    return sum;
}

static PyObject *discounted_sums(PyObject *self, PyObject *arguments) {
    Array *slab, *firsts, *lengths;
    double gamma;
    Py_ssize_t num_sums;
    if (!PyArg_ParseTuple(arguments, "O&O&O&dn", reward_slab, &slab, indices, &firsts, indices,
                          &lengths, &gamma, &num_sums))
        return NULL;
    Size num_pairs = size_of(slab) / 2, count = size_of(firsts), room = num_sums, done = 0, run = 0;
    Array *totals = shaped_like(firsts, NPY_FLOAT64);
    Array *sums = totals ? (Array *)PyArray_SimpleNew(1, &room, NPY_FLOAT32) : NULL;
    if (!sums || !require(size_of(lengths) == count, "a length for each run"))
        return both(totals, sums);
    const int64_t *first_rows = PyArray_DATA(firsts), *run_lengths = PyArray_DATA(lengths);
    const Pair *pairs = PyArray_DATA(slab);
    PyThreadState *state = release_gil((double)num_pairs * sizeof(Pair));
    for (; run < count; run++) {
        int64_t first = load(first_rows + run), length = load(run_lengths + run);
        if (!is_below(first, num_pairs + 1) || !is_below(length, num_pairs - first + 1)) break;
        if (room && length > room - done) break;
        float *own = room ? (float *)PyArray_DATA(sums) + done : NULL;
        ((double *)PyArray_DATA(totals))[run] = sum_run(pairs + first, length, gamma, own);
        done += room ? length : 0;
    }
    take_gil(state, run == count && done == room);
    return both(totals, sums);
}

/* ---- Searches ---- */

enum { SIDE_BY_SIDE = 256 };

/* For each of `count` values, how many of the ascending bounds it reaches. The searches advance
 * side by side, and no branch depends on a value, so that their waits for memory overlap. */
#define DEFINE_SEARCH(name, type)                                                                \
    static void name(const type *bounds, Size size, const type *values, int count,               \
                     int64_t *found) {                                                           \
        for (int i = 0; i < count; i++) found[i] = 0;                                            \
        for (; size > 1; size -= size / 2)                                                       \
            for (int i = 0; i < count; i++)                                                      \
                found[i] += size / 2 & -(int64_t)(values[i] >= bounds[found[i] + size / 2 - 1]); \
        for (int i = 0; size && i < count; i++) found[i] += values[i] >= bounds[found[i]];       \
    }
DEFINE_SEARCH(search_integers, int64_t)
DEFINE_SEARCH(search_floats, float)
DEFINE_SEARCH(search_doubles, double)

static int locate_numbers(const int64_t *ends, const uint64_t *shifts, Size num_runs,
                          int64_t common, const int64_t *numbers, Size size, int64_t *runs,
                          uint64_t *shifted) {
    for (Size done = 0; done < size; done += SIDE_BY_SIDE) {
        int count = (int)MIN(SIDE_BY_SIDE, size - done);
        if (common <= 0) search_integers(ends, num_runs, numbers + done, count, runs + done);
        for (Size i = done; i < done + count; i++) {
            int64_t number = load(numbers + i), run = common > 0 ? number / common : runs[i];
            if (number < 0 || !is_below(run, num_runs)) return 0;
            runs[i] = run, shifted[i] = (uint64_t)number + shifts[run];
        }
    }
    return 1;
}

static PyObject *locate(PyObject *self, PyObject *arguments) {
    Array *ends, *shifts, *given;
    long long common;
    if (!PyArg_ParseTuple(arguments, "O&O&LO&", indices, &ends, indices, &shifts, &common, indices,
                          &given))
        return NULL;
    Array *runs = shaped_like(given, NPY_INT64), *shifted = shaped_like(given, NPY_INT64);
    if (runs && shifted && require(size_of(shifts) == size_of(ends), "a shift for each run")) {
        Size num_runs = size_of(ends), size = size_of(given);
        PyThreadState *state = release_gil((double)size * sizeof(int64_t));
        take_gil(state, locate_numbers(PyArray_DATA(ends), PyArray_DATA(shifts), num_runs, common,
                                       PyArray_DATA(given), size, PyArray_DATA(runs),
                                       PyArray_DATA(shifted)));
    }
    return both(runs, shifted);
}

static INLINE void store(char *to, Size itemsize, int64_t value) {
    if (itemsize == 1)
        *(uint8_t *)to = (uint8_t)value;
    else if (itemsize == 2)
        *(uint16_t *)to = (uint16_t)value;
    else if (itemsize == 4)
        *(uint32_t *)to = (uint32_t)value;
    else
        *(int64_t *)to = value;
}

enum { CELLS = 1024, DIGITIZED_ROWS = 4096 };

/* Some rows of one column. An even grid over the bounds guesses each value's bin, so that few
 * values need a search. `fenced` has room for the bounds between -infinity and two NaNs. */
#define DEFINE_DIGITIZE(name, type, search)                                                        \
    static void name(const type *bounds, Size size, type *fenced, const type *values, Size width,  \
                     Size count, char *out, Size itemsize) {                                       \
        memcpy(fenced + 1, bounds, size * sizeof(type));                                           \
        fenced[0] = -INFINITY, fenced[size + 1] = fenced[size + 2] = NAN;                          \
        int cells = (int)MIN(CELLS, count / 4 + 2);                                                \
        type low = fenced[1], scale = (cells - 2) / (fenced[size] - low), top = (type)(cells - 1); \
        Size guesses[CELLS], bin = 0;                                                              \
        for (int cell = 0; cell < cells; guesses[cell++] = bin)                                    \
            while (bin < size && (fenced[bin + 1] - low) * scale + 1 < cell) bin++;                \
        for (Size row = 0; row < count; row++) {                                                   \
            type value = values[row * width], place = (value - low) * scale + 1;                   \
            place = MAX(place, (type)0);                                                           \
            int64_t found = guesses[(int)MIN(place, top)];                                         \
            found += value >= fenced[found + 1];                                                   \
            if (!(value >= fenced[found]) | (value >= fenced[found + 1])) {                        \
                int64_t searched;                                                                  \
                search(bounds, size, &value, 1, &searched);                                        \
                found = searched;                                                                  \
            }                                                                                      \
            store(out + row * width * itemsize, itemsize, found);                                  \
        }                                                                                          \
    }
DEFINE_DIGITIZE(digitize_floats, float, search_floats)
DEFINE_DIGITIZE(digitize_doubles, double, search_doubles)

static PyObject *digitize(PyObject *self, PyObject *arguments) {
    Array *bounds, *values, *out;
    if (!PyArg_ParseTuple(arguments, "O&O&O&", numbers, &bounds, numbers, &values, numbers, &out))
        return NULL;
    int type = PyArray_TYPE(values);
    if (!require((type == NPY_FLOAT32 || type == NPY_FLOAT64) && PyArray_TYPE(bounds) == type &&
                     PyArray_NDIM(bounds) == 2 && PyArray_NDIM(values) == 2 &&
                     PyArray_DIM(bounds, 0) == PyArray_DIM(values, 1),
                 "bounds for each column") ||
        !require(
            PyArray_ISINTEGER(out) && PyArray_ISWRITEABLE(out) && size_of(out) == size_of(values),
            "a writable integer for each value"))
        return NULL;
    Size rows = PyArray_DIM(values, 0), width = PyArray_DIM(values, 1),
         size = PyArray_DIM(bounds, 1);
    Size itemsize = PyArray_ITEMSIZE(out);
    void *limits = PyArray_DATA(bounds), *given = PyArray_DATA(values);
    void *fenced = PyMem_New(double, size + 3);
    if (!fenced) return PyErr_NoMemory();
    PyThreadState *state = release_gil((double)rows * width * sizeof(float));
    for (Size row = 0; width && row < rows; row += DIGITIZED_ROWS) {
        Size count = MIN(DIGITIZED_ROWS, rows - row);
        for (Size column = 0, at = row * width; column < width; column++, at++) {
            char *to = PyArray_BYTES(out) + at * itemsize;
            if (type == NPY_FLOAT32)
                digitize_floats((float *)limits + column * size, size, fenced, (float *)given + at,
                                width, count, to, itemsize);
            else
                digitize_doubles((double *)limits + column * size, size, fenced,
                                 (double *)given + at, width, count, to, itemsize);
        }
    }
    take_gil(state, 1);
    PyMem_Free(fenced);
    Py_RETURN_NONE;
}

/* ---- Sum trees ---- */

/* Eight siblings are one cache line. Those below node n start at 8(n + 1); the root's at 0. */
enum { CHILDREN = 8, CHILD_BITS = 3, DEEPEST = 16 };

typedef struct {
    double *nodes;
    int depth;
    Size firsts[DEEPEST], num_leaves; /* Where each level starts, from the leaves' on. */
} Tree;

static int tree_of(PyObject *x, void *to) {
    Array *nodes = checked(x, NPY_FLOAT64);
    if (!nodes) return 0;
    Tree *tree = to;
    Size size = CHILDREN, width = CHILDREN;
    for (tree->depth = 1; size < size_of(nodes) && tree->depth < DEEPEST; tree->depth++)
        size += width *= CHILDREN;
    if (!require(size == size_of(nodes) && PyArray_ISWRITEABLE(nodes), "a whole, writable tree"))
        return 0;
    tree->nodes = PyArray_DATA(nodes), tree->num_leaves = width;
    for (int level = 0; level < tree->depth; level++, width /= CHILDREN)
        tree->firsts[level] = size -= width;
    return 1;
}

static INLINE double next_factor(double factor) {
    factor *= factor, factor *= factor;
    return factor * factor;
}

static int set_leaves(const Tree *tree, const int64_t *leaves, const double *values, int count,
                    double gamma) {
    int64_t at[SIDE_BY_SIDE];
    double *nodes = tree->nodes, factor = gamma;
    for (int i = 0; i < count; i++) {
        if (!is_below(at[i] = load(leaves + i), tree->num_leaves)) return 0;
        PREFETCH(nodes + (at[i] += tree->firsts[0]));
    }
    for (int i = 0; i < count; i++) nodes[at[i]] = values[i];
    for (int level = 1; level < tree->depth; level++, factor = next_factor(factor)) {
        int parents = 0;
        for (int i = 0; i < count; i++) {
            int64_t parent = at[i] / CHILDREN - 1;
            if (parents && parent == at[parents - 1]) continue;
            const double *children = nodes + (parent + 1) * CHILDREN;
            double sum = children[CHILDREN - 1];
            for (int child = CHILDREN - 2; child >= 0; child--)
                sum = children[child] + factor * sum;
            nodes[at[parents++] = parent] = sum;
        }
        count = parents;
    }
    return 1;
}

static PyObject *tree_set(PyObject *self, PyObject *arguments) {
    Tree tree;
    Array *leaves, *values;
    double gamma;
    if (!PyArg_ParseTuple(arguments, "O&O&O&d", tree_of, &tree, indices, &leaves, doubles, &values,
                          &gamma) ||
        !require(size_of(leaves) == size_of(values), "a value for each leaf"))
        return NULL;
    Size size = size_of(leaves);
    int in_bounds = 1;
    PyThreadState *state = release_gil((double)size * LINE_BYTES);
    for (Size done = 0; in_bounds && done < size; done += SIDE_BY_SIDE)
        in_bounds = set_leaves(&tree, (int64_t *)PyArray_DATA(leaves) + done,
                             (double *)PyArray_DATA(values) + done,
                             (int)MIN(SIDE_BY_SIDE, size - done), gamma);
    take_gil(state, in_bounds);
    return in_bounds ? Py_NewRef(Py_None) : NULL;
}

/* All searches go down one level at a time, so that their waits for memory overlap. */
static void find_leaves(const Tree *tree, const double *fractions, int count, int64_t *leaves,
                      double *values) {
    int64_t at[SIDE_BY_SIDE];
    double left[SIDE_BY_SIDE], total = 0;
    for (int child = 0; child < CHILDREN; child++) total += tree->nodes[child];
    for (int i = 0; i < count; i++) at[i] = -1, left[i] = fractions[i] * total;
    for (int level = tree->depth - 1; level >= 0; level--)
        for (int i = 0; i < count; i++) {
            const double *children = tree->nodes + (at[i] + 1) * CHILDREN;
            double sums[CHILDREN + 1] = {0};
            int passed = 0;
            for (int child = 0; child < CHILDREN; child++) {
                sums[child + 1] = sums[child] + children[child];
                passed += sums[child + 1] <= left[i];
            }
            if (passed == CHILDREN) /* By rounding. */
                while (--passed && !(children[passed] > 0)) continue;
            left[i] -= sums[passed];
            at[i] = (at[i] + 1) * CHILDREN + passed;
            if (level) PREFETCH(tree->nodes + (at[i] + 1) * CHILDREN);
        }
    for (int i = 0; i < count; i++)
        leaves[i] = at[i] - tree->firsts[0], values[i] = tree->nodes[at[i]];
}

static PyObject *tree_find(PyObject *self, PyObject *arguments) {
    Tree tree;
    Array *fractions;
    if (!PyArg_ParseTuple(arguments, "O&O&", tree_of, &tree, doubles, &fractions)) return NULL;
    Array *leaves = shaped_like(fractions, NPY_INT64), *values = shaped_like(fractions, NPY_FLOAT64);
    Size size = leaves && values ? size_of(fractions) : 0;
    PyThreadState *state = release_gil((double)size * LINE_BYTES);
    for (Size done = 0; done < size; done += SIDE_BY_SIDE)
        find_leaves(&tree, (double *)PyArray_DATA(fractions) + done,
                  (int)MIN(SIDE_BY_SIDE, size - done), (int64_t *)PyArray_DATA(leaves) + done,
                  (double *)PyArray_DATA(values) + done);
    take_gil(state, 1);
    return both(leaves, values);
}

/* Each term is the highest node that starts at `at` and ends within the range. */
static double sum_range(const Tree *tree, int64_t at, int64_t stop, const double *factors) {
    double sum = 0, weight = 1;
    for (int level = 0; at < stop; at += (int64_t)1 << CHILD_BITS * level) {
        int64_t wider = (int64_t)CHILDREN << CHILD_BITS * level;
        for (; level + 1 < tree->depth && !(at & (wider - 1)) && at + wider <= stop; level++)
            wider *= CHILDREN;
        while (at + ((int64_t)1 << CHILD_BITS * level) > stop) level--;
        sum += weight * tree->nodes[tree->firsts[level] + (at >> CHILD_BITS * level)];
        weight *= factors[level];
    }
    return sum;
}

static PyObject *tree_sums(PyObject *self, PyObject *arguments) {
    Tree tree;
    Array *starts, *stops;
    double factors[DEEPEST];
    if (!PyArg_ParseTuple(arguments, "O&O&O&d", tree_of, &tree, indices, &starts, indices, &stops,
                          factors) ||
        !require(size_of(starts) == size_of(stops), "a stop for each start"))
        return NULL;
    for (int level = 1; level < DEEPEST; level++) factors[level] = next_factor(factors[level - 1]);
    Array *sums = shaped_like(starts, NPY_FLOAT64);
    if (!sums) return NULL;
    const int64_t *from = PyArray_DATA(starts), *to = PyArray_DATA(stops);
    Size number = 0, count = size_of(starts);
    PyThreadState *state = release_gil((double)count * LINE_BYTES);
    for (; number < count; number++) {
        int64_t start = load(from + number), stop = load(to + number);
        if (!is_below(start, tree.num_leaves + 1) || !is_below(stop, tree.num_leaves + 1)) break;
        ((double *)PyArray_DATA(sums))[number] = sum_range(&tree, start, stop, factors);
    }
    take_gil(state, number == count);
    if (PyErr_Occurred()) Py_CLEAR(sums);
    return (PyObject *)sums;
}

/* ---- Random draws ---- */

static PyTypeObject *bit_generator_class;
static PyObject *capsule_name;

static bitgen_t *bits_of(PyObject *owner) {
    /* A capsule alone would not keep its generator alive. */
    int is_generator = PyObject_TypeCheck(owner, bit_generator_class);
    PyObject *capsule =
        require(is_generator, "a BitGenerator") ? PyObject_GetAttr(owner, capsule_name) : NULL;
    bitgen_t *bits = capsule ? PyCapsule_GetPointer(capsule, "BitGenerator") : NULL;
    Py_XDECREF(capsule);
    return bits && require(bits->state && bits->next_double, "a BitGenerator that draws") ? bits
                                                                                          : NULL;
}

/* The caller holds the bit generator's lock. */
static PyObject *draw(PyObject *self, PyObject *arguments) {
    PyObject *owner;
    long long size;
    Py_ssize_t wanted;
    if (!PyArg_ParseTuple(arguments, "OLn", &owner, &size, &wanted)) return NULL;
    bitgen_t *bits = bits_of(owner);
    if (!bits || !require(0 <= size && size < 1LL << 53, "a size within [0, 2^53)")) return NULL;
    Size count = wanted;
    Array *drawn = (Array *)PyArray_SimpleNew(1, &count, NPY_INT64);
    for (Size i = 0; drawn && i < count; i++)
        ((int64_t *)PyArray_DATA(drawn))[i] =
            (int64_t)(bits->next_double(bits->state) * (double)size);
    return (PyObject *)drawn;
}

/* ---- The module ---- */

#define LOOP(name, signature) {#name, name, METH_VARARGS, #name signature}

static PyMethodDef methods[] = {
    LOOP(gather, "(slabs, rows, outputs, copies) -> arrays. Row -1 gives zeros."),
    LOOP(pack, "(slabs, rows, arrays, copies)"),
    LOOP(equal, "(slabs, rows, arrays, copies) -> whether a pack would change no byte"),
    LOOP(advance, "(counts, heads, tags, row_tags, successors, size, rings) -> their new heads"),
    LOOP(append, "(the arguments of advance, slabs, heads, arrays, copies) -> the new heads"),
    LOOP(append_queued, "(*rings, *queues, slabs, arrays, copies, links) -> paused, broken"),
    LOOP(shift, "(images, offsets, rows) -> images"),
    LOOP(affine, "(values, shift, factor) -> values"),
    LOOP(fold, "(slab, rows, steps, gamma, successors, summed) -> rewards, discounts, *sums"),
    LOOP(discounted_sums, "(slab, firsts, lengths, gamma, number of sums or 0) -> totals, sums"),
    LOOP(locate, "(ends, shifts, common length, numbers) -> runs, shifted numbers"),
    LOOP(digitize, "(bounds, values, out)"),
    LOOP(tree_set, "(nodes, leaves, values, gamma)"),
    LOOP(tree_find, "(nodes, fractions) -> leaves, values"),
    LOOP(tree_sums, "(nodes, starts, stops, gamma) -> sums"),
    LOOP(draw, "(bit generator, size, count) -> numbers"),
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, -1, methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    import_array();
    PyObject *random = PyImport_ImportModule("numpy.random");
    if (random)
        bit_generator_class = (PyTypeObject *)PyObject_GetAttrString(random, "BitGenerator");
    Py_XDECREF(random);
    if (!bit_generator_class || !(capsule_name = PyUnicode_InternFromString("capsule")))
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "INTERFACE", INTERFACE)) Py_CLEAR(module);
    return module;
}
