/* The kernel: loops over plain arrays, which know nothing of episodes.
 *
 * backend.py has the twin of each loop, and says what it computes. Every argument is checked here.
 * An index is checked where it is used, since another thread may write to it meanwhile.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

/* kernel.py refuses a build with another number. Raise both when a loop's arguments change. */
#define INTERFACE 1

#if defined(__GNUC__)
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define PREFETCH(address) ((void)(address))
#endif

enum {
    LINE_BYTES = 64,
    ROWS_AHEAD = 16,        /* How far reads from memory are started ahead of their use. */
    PREFETCHED_BYTES = 384, /* Past these, the processor sees by itself that a row goes on. */
    /* Taking the GIL back can cost 5 ms while another thread runs, so short loops keep it. */
    LEAST_BYTES_WITHOUT_GIL = 1 << 17,
};

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* ---- Arguments ---- */

/* The arrays that a call holds, so that their memory stays while it runs. */
typedef struct {
    Py_buffer *views;
    Py_ssize_t count;
} Held;

static int hold_begin(Held *held, Py_ssize_t most) {
    held->count = 0;
    held->views = PyMem_New(Py_buffer, most + 1);
    return held->views ? 0 : (PyErr_NoMemory(), -1);
}

/* Lets the arrays go, and gives the call's result. */
static PyObject *hold_end(Held *held) {
    while (held->count) PyBuffer_Release(&held->views[--held->count]);
    PyMem_Free(held->views);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

#define NUMBERS "?bBhHiIlLqQefd"
#define INTEGERS "bBhHiIlLqQ"
#define INDICES "lq", 8
#define FLOATS "f", 4
enum { READ = 0, WRITE = PyBUF_WRITABLE };

static char type_code(const Py_buffer *view) {
    const char *format = view->format ? view->format : "B";
    if (format[0] == '@' || format[0] == '=' || format[0] == (PY_LITTLE_ENDIAN ? '<' : '>')) format++;
    return format[0] && !format[1] ? format[0] : '*';
}

/* A C-contiguous, aligned array of one of the `struct` type codes. An itemsize of 0 is any. */
static Py_buffer *hold(Held *held, PyObject *array, int access, const char *codes, int itemsize,
                       const char *name) {
    Py_buffer *view = &held->views[held->count];
    if (PyErr_Occurred()) return NULL;
    if (PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | access)) return NULL;
    held->count++;
    if (!strchr(codes, type_code(view)) || view->itemsize < 1 ||
        (itemsize && view->itemsize != itemsize) ||
        (view->len && (uintptr_t)view->buf % view->itemsize)) {
        PyErr_Format(PyExc_TypeError, "The kernel's %s has the wrong dtype, or is unaligned.", name);
        return NULL;
    }
    return view;
}

static Py_ssize_t size_of(const Py_buffer *view) { return view->len / view->itemsize; }

static int require(int condition, const char *what) {
    if (!condition) PyErr_Format(PyExc_ValueError, "The kernel needs %s.", what);
    return condition;
}

static PyThreadState *release_gil(double bytes) {
    return bytes < LEAST_BYTES_WITHOUT_GIL ? NULL : PyEval_SaveThread();
}

static void take_gil(PyThreadState *state, int in_bounds) {
    if (state) PyEval_RestoreThread(state);
    if (!in_bounds) PyErr_SetString(PyExc_IndexError, "The kernel was given a row outside its slab.");
}

static inline int64_t load(const int64_t *index) { return *(const volatile int64_t *)index; }
static inline int is_below(int64_t index, Py_ssize_t limit) { return (uint64_t)index < (uint64_t)limit; }

/* ---- gather and pack ---- */

/* Columns of a slab at scattered rows, and the same values in consecutive rows of an array. */
typedef struct {
    char *slab, *array; /* At the first column. */
    const int64_t *rows;
    Py_ssize_t count, slab_rows, slab_stride, array_stride;
    Py_ssize_t bytes; /* Of one row in the array. */
    int narrows;      /* From float64 to float32. */
    Py_ssize_t prefetched; /* Bytes from `slab` on, also for the following copies from these rows. */
    Py_ssize_t done;
} Copy;

static inline void move(char *to, const char *from, Py_ssize_t bytes) {
    /* A call of memmove costs more than a small leaf's copy. The last piece may overlap. */
#define PIECE(size, at) memmove(to + (at), from + (at), size)
    if (bytes > 512) {
        memmove(to, from, bytes);
    } else if (bytes >= 16) {
        for (Py_ssize_t at = 0; at < bytes - 16; at += 16) PIECE(16, at);
        PIECE(16, bytes - 16);
    } else if (bytes >= 8) {
        PIECE(8, 0), PIECE(8, bytes - 8);
    } else if (bytes >= 4) {
        PIECE(4, 0), PIECE(4, bytes - 4);
    } else {
        PIECE(1, 0), PIECE(1, bytes / 2), PIECE(1, bytes - 1);
    }
}

static inline void prefetch_row(const Copy *copy, Py_ssize_t number) {
    int64_t row = number < copy->count ? load(copy->rows + number) : -1;
    if (!is_below(row, copy->slab_rows)) return;
    const char *first = copy->slab + row * copy->slab_stride;
    for (Py_ssize_t at = 0; at < copy->prefetched; at += LINE_BYTES) PREFETCH(first + at);
    PREFETCH(first + copy->prefetched - 1);
}

static inline int copy_until(const Copy copy, Py_ssize_t stop, const int packs) {
    char *array = copy.array + copy.done * copy.array_stride;
    for (Py_ssize_t number = copy.done; number < stop; number++, array += copy.array_stride) {
        if (!packs && copy.prefetched) prefetch_row(&copy, number + ROWS_AHEAD);
        int64_t row = load(copy.rows + number);
        if (!is_below(row, copy.slab_rows)) {
            if (packs || row != -1) return 0;
            memset(array, 0, copy.bytes);
            continue;
        }
        char *slab = copy.slab + row * copy.slab_stride;
        if (packs) {
            move(slab, array, copy.bytes);
        } else if (copy.narrows) {
            for (Py_ssize_t i = 0; i < copy.bytes / 4; i++) ((float *)array)[i] = (float)((double *)slab)[i];
        } else {
            move(array, slab, copy.bytes);
        }
    }
    return 1;
}

/* All copies advance together, a few rows at a time, so that each row comes from memory once. */
static int run_copies(Copy *copies, Py_ssize_t count, int packs) {
    Py_ssize_t fewest = PY_SSIZE_T_MAX;
    for (Copy *copy = copies; copy < copies + count; copy++) {
        fewest = MIN(fewest, copy->count);
        for (int number = 0; !packs && copy->prefetched && number < ROWS_AHEAD; number++)
            prefetch_row(copy, number);
    }
    Py_ssize_t rounds = count ? (fewest - 1) / (packs ? 4 * ROWS_AHEAD : ROWS_AHEAD) + 1 : 0;
    for (Py_ssize_t round = 1; round <= rounds; round++) {
        for (Copy *copy = copies; copy < copies + count; copy++) {
            Py_ssize_t stop = MIN(copy->count, round * ((copy->count - 1) / rounds + 1));
            if (!(packs ? copy_until(*copy, stop, 1) : copy_until(*copy, stop, 0))) return 0;
            copy->done = stop;
        }
    }
    return 1;
}

/* One line of the list of copies. Columns count values, not bytes. */
typedef struct { int64_t rows, slab, start, stop, array, array_start; } Line;

/* The array at `index` of a tuple. One that no line names is never looked at, so it may be text. */
static Py_buffer *hold_item(Held *held, Py_buffer **known, PyObject *arrays, int64_t index, int access,
                            const char *codes, int itemsize, const char *name) {
    if (PyErr_Occurred() || !require(is_below(index, PyTuple_GET_SIZE(arrays)), "copies of given arrays"))
        return NULL;
    if (!known[index]) known[index] = hold(held, PyTuple_GET_ITEM(arrays, index), access, codes, itemsize, name);
    return known[index];
}

static int describe_copy(Copy *copy, Line line, Py_buffer *slab, Py_buffer *rows, Py_buffer *array, int packs) {
    if (!require(slab->ndim == 2 && array->ndim >= rows->ndim, "slabs of two axes, and arrays of rows"))
        return 0;
    *copy = (Copy){0};
    if (!array->len) return 1;
    Py_ssize_t count = 1;
    for (int axis = 0; axis < rows->ndim; axis++) count *= array->shape[axis];
    Py_ssize_t array_width = size_of(array) / count;
    int narrows = !packs && type_code(slab) == 'd' && type_code(array) == 'f';
    if (!require(packs ? count <= size_of(rows) : count == size_of(rows), "a row for each of an array's") ||
        !require(narrows || slab->itemsize == array->itemsize, "a slab and its arrays of one dtype") ||
        !require(0 <= line.start && line.start <= line.stop && line.stop <= slab->shape[1] &&
                     0 <= line.array_start && line.stop - line.start <= array_width - line.array_start,
                 "columns within their arrays"))
        return 0;
    *copy = (Copy){
        .slab = (char *)slab->buf + line.start * slab->itemsize,
        .array = (char *)array->buf + line.array_start * array->itemsize,
        .rows = rows->buf,
        .count = count,
        .slab_rows = slab->shape[0],
        .slab_stride = slab->shape[1] * slab->itemsize,
        .array_stride = array_width * array->itemsize,
        .bytes = (line.stop - line.start) * array->itemsize,
        .narrows = narrows,
        .prefetched = MIN((line.stop - line.start) * slab->itemsize, PREFETCHED_BYTES),
    };
    return 1;
}

static PyObject *copy_rows(PyObject *arguments, int packs) {
    PyObject *slabs, *rows, *arrays, *listed;
    if (!PyArg_ParseTuple(arguments, "O!O!O!O", &PyTuple_Type, &slabs, &PyTuple_Type, &rows, &PyTuple_Type,
                          &arrays, &listed))
        return NULL;
    Py_ssize_t first_rows = PyTuple_GET_SIZE(slabs), first_array = first_rows + PyTuple_GET_SIZE(rows);
    Py_ssize_t total = first_array + PyTuple_GET_SIZE(arrays), count = 0;
    Held held;
    if (hold_begin(&held, total + 1)) return NULL;
    Py_buffer *lines = hold(&held, listed, READ, INDICES, "list of copies");
    if (!lines || !require(lines->ndim == 2 && lines->shape[1] == 6, "six numbers for each copy"))
        return hold_end(&held);
    Py_buffer **known = PyMem_Calloc(total + 1, sizeof(Py_buffer *));
    Copy *copies = PyMem_New(Copy, lines->shape[0] + 1), *leader = NULL;
    int64_t leaders_slab = -1;
    double bytes = 0;
    if (!known || !copies) PyErr_NoMemory();
    for (Py_ssize_t number = 0; !PyErr_Occurred() && number < lines->shape[0]; number++) {
        Line line = ((Line *)lines->buf)[number];
        Py_buffer *slab = hold_item(&held, known, slabs, line.slab, packs ? WRITE : READ, NUMBERS, 0, "slab");
        Py_buffer *at = hold_item(&held, known + first_rows, rows, line.rows, READ, INDICES, "rows");
        Py_buffer *array =
            hold_item(&held, known + first_array, arrays, line.array, packs ? READ : WRITE, NUMBERS, 0, "array");
        Copy *copy = &copies[count];
        if (!array || !describe_copy(copy, line, slab, at, array, packs) || !copy->bytes) continue;
        count++, bytes += (double)copy->bytes * copy->count;
        /* Neighbours in a row are prefetched as one. */
        Py_ssize_t gap = leader && leader->rows == copy->rows && leaders_slab == line.slab ? copy->slab - leader->slab : -1;
        if (0 <= gap && gap + copy->prefetched <= PREFETCHED_BYTES) {
            leader->prefetched = MAX(leader->prefetched, gap + copy->prefetched);
            copy->prefetched = 0;
        } else {
            leader = copy, leaders_slab = line.slab;
        }
    }
    if (!PyErr_Occurred()) {
        PyThreadState *state = release_gil(bytes);
        take_gil(state, run_copies(copies, count, packs));
    }
    PyMem_Free(known);
    PyMem_Free(copies);
    return hold_end(&held);
}

static PyObject *gather(PyObject *self, PyObject *arguments) { return copy_rows(arguments, 0); }
static PyObject *pack(PyObject *self, PyObject *arguments) { return copy_rows(arguments, 1); }

/* ---- Discounted sums ---- */

typedef struct { float reward, discount; } Pair;

static Py_buffer *hold_pairs(Held *held, PyObject *slab) {
    Py_buffer *pairs = hold(held, slab, READ, FLOATS, "slab");
    return pairs && require(pairs->ndim == 2 && pairs->shape[1] == 2, "a slab of two columns") ? pairs : NULL;
}

static int fold_rows(const Pair *pairs, Py_ssize_t num_pairs, const int64_t *successors, const int64_t *rows,
                     const int64_t *steps, Py_ssize_t count, double gamma, float *rewards, float *discounts) {
    for (Py_ssize_t number = 0; number < count; number++) {
        int64_t coming = number + ROWS_AHEAD < count ? load(rows + number + ROWS_AHEAD) : -1;
        if (is_below(coming, num_pairs)) {
            PREFETCH(pairs + coming), PREFETCH(pairs + MIN(coming + 4, num_pairs - 1));
            if (successors) PREFETCH(successors + coming), PREFETCH(successors + MIN(coming + 3, num_pairs - 1));
        }
        int64_t row = load(rows + number), terms = load(steps + number);
        /* More terms than rows would mean a circle of successors, which could run for years. */
        if (!is_below(row, num_pairs) || terms > num_pairs) return 0;
        double reward = pairs[row].reward, discount = pairs[row].discount;
        for (int64_t term = 1; term < terms; term++) {
            row = successors ? load(successors + row) : row + 1;
            if (!is_below(row, num_pairs)) return 0;
            double weight = discount * gamma;
            reward += weight * pairs[row].reward;
            discount = weight * pairs[row].discount;
        }
        rewards[number] = (float)reward, discounts[number] = (float)discount;
    }
    return 1;
}

static PyObject *fold(PyObject *self, PyObject *arguments) {
    PyObject *given[6];
    double gamma;
    Held held;
    if (!PyArg_ParseTuple(arguments, "OOOOdOO", given, given + 1, given + 2, given + 3, &gamma, given + 4, given + 5) ||
        hold_begin(&held, 6))
        return NULL;
    Py_buffer *pairs = hold_pairs(&held, given[0]);
    Py_buffer *successors = given[1] == Py_None ? NULL : hold(&held, given[1], READ, INDICES, "successors");
    Py_buffer *rows = hold(&held, given[2], READ, INDICES, "rows");
    Py_buffer *steps = hold(&held, given[3], READ, INDICES, "steps");
    Py_buffer *rewards = hold(&held, given[4], WRITE, FLOATS, "rewards");
    Py_buffer *discounts = hold(&held, given[5], WRITE, FLOATS, "discounts");
    if (discounts && require(!successors || size_of(successors) == pairs->shape[0], "a successor for each row") &&
        require(steps->len == rows->len && size_of(rewards) == size_of(rows) && discounts->len == rewards->len,
                "steps, a reward and a discount for each row")) {
        PyThreadState *state = release_gil((double)size_of(rows) * LINE_BYTES);
        take_gil(state, fold_rows(pairs->buf, pairs->shape[0], successors ? successors->buf : NULL, rows->buf,
                                  steps->buf, size_of(rows), gamma, rewards->buf, discounts->buf));
    }
    return hold_end(&held);
}

/* The sum from the run's first row. With `sums`, that from each of its rows goes there. */
static double sum_run(const Pair *run, int64_t length, double gamma, float *sums) {
    double sum = 0, squared = gamma * gamma, fourth = squared * squared;
    /* Four rewards at a time, since each step of the plain recurrence waits for the one before. */
    for (; !sums && fourth != 0 && length >= 4; length -= 4) {
        const Pair *p = run + length - 4;
        sum = fourth * sum + (p[0].reward + gamma * p[1].reward + squared * (p[2].reward + gamma * p[3].reward));
    }
    while (length--) {
        sum = run[length].reward + (gamma == 0 ? 0 : gamma * sum); /* 0 * NaN would be NaN. */
        if (sums) sums[length] = (float)sum;
    }
    return sum;
}

static PyObject *discounted_sums(PyObject *self, PyObject *arguments) {
    PyObject *given[5];
    double gamma;
    Held held;
    if (!PyArg_ParseTuple(arguments, "OOOdOO", given, given + 1, given + 2, &gamma, given + 3, given + 4) ||
        hold_begin(&held, 5))
        return NULL;
    Py_buffer *pairs = hold_pairs(&held, given[0]);
    Py_buffer *firsts = hold(&held, given[1], READ, INDICES, "first rows");
    Py_buffer *lengths = hold(&held, given[2], READ, INDICES, "lengths");
    Py_buffer *totals = hold(&held, given[3], WRITE, "d", 8, "totals");
    Py_buffer *sums = given[4] == Py_None ? NULL : hold(&held, given[4], WRITE, FLOATS, "sums");
    if (PyErr_Occurred() || !require(lengths->len == firsts->len && totals->len == firsts->len, "a length and a total for each run"))
        return hold_end(&held);
    PyThreadState *state = release_gil((double)pairs->len);
    Py_ssize_t done = 0, run = 0;
    for (; run < size_of(firsts); run++) {
        int64_t first = load((int64_t *)firsts->buf + run), length = load((int64_t *)lengths->buf + run);
        if (!is_below(first, pairs->shape[0] + 1) || !is_below(length, pairs->shape[0] - first + 1) ||
            (sums && length > size_of(sums) - done))
            break;
        ((double *)totals->buf)[run] = sum_run((Pair *)pairs->buf + first, length, gamma, sums ? (float *)sums->buf + done : NULL);
        done += sums ? length : 0;
    }
    take_gil(state, run == size_of(firsts));
    return hold_end(&held);
}

/* ---- Searches ---- */

enum { SIDE_BY_SIDE = 16 }; /* Searches that advance together, so that their waits overlap. */

/* For each of `count` values, how many of the ascending bounds it reaches. No branch depends on one. */
#define DEFINE_SEARCH(name, type)                                                                   \
    static inline void name(const type *bounds, Py_ssize_t size, const type *values, int count,     \
                            int64_t *found) {                                                       \
        for (int i = 0; i < count; i++) found[i] = 0;                                               \
        for (; size > 1; size -= size / 2)                                                          \
            for (int i = 0; i < count; i++) found[i] += size / 2 & -(int64_t)(values[i] >= bounds[found[i] + size / 2 - 1]); \
        for (int i = 0; size && i < count; i++) found[i] += values[i] >= bounds[found[i]];          \
    }
DEFINE_SEARCH(search_integers, int64_t)
DEFINE_SEARCH(search_floats, float)
DEFINE_SEARCH(search_doubles, double)

static PyObject *search(PyObject *self, PyObject *arguments) {
    PyObject *given[3];
    Held held;
    if (!PyArg_ParseTuple(arguments, "OOO", given, given + 1, given + 2) || hold_begin(&held, 3)) return NULL;
    Py_buffer *bounds = hold(&held, given[0], READ, INDICES, "bounds");
    Py_buffer *values = hold(&held, given[1], READ, INDICES, "values");
    Py_buffer *out = hold(&held, given[2], WRITE, INDICES, "result");
    if (out && require(out->len == values->len, "a result for each value")) {
        PyThreadState *state = release_gil((double)values->len);
        for (Py_ssize_t done = 0; done < size_of(values); done += SIDE_BY_SIDE) {
            int64_t found[SIDE_BY_SIDE];
            int count = (int)MIN(SIDE_BY_SIDE, size_of(values) - done);
            search_integers(bounds->buf, size_of(bounds), (int64_t *)values->buf + done, count, found);
            memcpy((int64_t *)out->buf + done, found, count * sizeof(int64_t));
        }
        take_gil(state, 1);
    }
    return hold_end(&held);
}

static inline void store(char *to, Py_ssize_t itemsize, int64_t value) {
    if (itemsize == 1) *(uint8_t *)to = (uint8_t)value;
    else if (itemsize == 2) *(uint16_t *)to = (uint16_t)value;
    else if (itemsize == 4) *(uint32_t *)to = (uint32_t)value;
    else *(int64_t *)to = value;
}

enum { ROWS_IN_CACHE = 256 };

/* Some rows of one column. Evenly spaced bounds let a guess stand in for nearly every search. */
#define DEFINE_DIGITIZE(name, type, search)                                                         \
    static void name(const type *bounds, Py_ssize_t size, const type *values, Py_ssize_t width,     \
                     int count, char *out, Py_ssize_t itemsize) {                                   \
        type missed[ROWS_IN_CACHE], low = size ? bounds[0] : 0, top = (type)size;                   \
        type scale = size > 1 ? (size - 1) / (bounds[size - 1] - low) : 0;                          \
        int rows[ROWS_IN_CACHE], misses = 0;                                                        \
        for (int row = 0; row < count; row++) {                                                     \
            type value = values[row * width], place = (value - low) * scale + 1;                    \
            int64_t guess = (int64_t)MIN(MAX(place, (type)0), top);                                 \
            guess = MIN(guess, size);                                                               \
            store(out + row * width * itemsize, itemsize, guess);                                   \
            missed[misses] = value, rows[misses] = row;                                             \
            misses += size && (((guess > 0) & !(value >= bounds[guess - (guess > 0)])) |            \
                               ((guess < size) & (value >= bounds[guess - (guess == size)])));      \
        }                                                                                           \
        int64_t found[ROWS_IN_CACHE];                                                               \
        search(bounds, size, missed, misses, found);                                                \
        for (int i = 0; i < misses; i++) store(out + rows[i] * width * itemsize, itemsize, found[i]); \
    }
DEFINE_DIGITIZE(digitize_floats, float, search_floats)
DEFINE_DIGITIZE(digitize_doubles, double, search_doubles)

static PyObject *digitize(PyObject *self, PyObject *arguments) {
    PyObject *given[3];
    Held held;
    if (!PyArg_ParseTuple(arguments, "OOO", given, given + 1, given + 2) || hold_begin(&held, 3)) return NULL;
    Py_buffer *bounds = hold(&held, given[0], READ, "fd", 0, "bounds");
    Py_buffer *values = hold(&held, given[1], READ, "fd", 0, "values");
    Py_buffer *out = hold(&held, given[2], WRITE, INTEGERS, 0, "result");
    if (!out || !require(bounds->ndim == 2 && values->ndim == 2 && bounds->shape[0] == values->shape[1] &&
                             bounds->itemsize == values->itemsize && size_of(out) == size_of(values),
                         "bounds for each column, and a result for each value"))
        return hold_end(&held);
    Py_ssize_t width = values->shape[1], size = bounds->shape[1];
    PyThreadState *state = release_gil((double)values->len);
    for (Py_ssize_t row = 0; width && row < values->shape[0]; row += ROWS_IN_CACHE) {
        int count = (int)MIN(ROWS_IN_CACHE, values->shape[0] - row);
        for (Py_ssize_t column = 0, at = row * width; column < width; column++, at++) {
            char *to = (char *)out->buf + at * out->itemsize;
            if (values->itemsize == 4)
                digitize_floats((float *)bounds->buf + column * size, size, (float *)values->buf + at, width, count, to, out->itemsize);
            else
                digitize_doubles((double *)bounds->buf + column * size, size, (double *)values->buf + at, width, count, to, out->itemsize);
        }
    }
    take_gil(state, 1);
    return hold_end(&held);
}

/* ---- The module ---- */

static PyMethodDef methods[] = {
    {"gather", gather, METH_VARARGS, "gather(slabs, rows, arrays, copies). Row -1 gives zeros."},
    {"pack", pack, METH_VARARGS, "pack(slabs, rows, arrays, copies)"},
    {"fold", fold, METH_VARARGS, "fold(slab, successors, rows, steps, gamma, rewards, discounts)"},
    {"discounted_sums", discounted_sums, METH_VARARGS, "discounted_sums(slab, firsts, lengths, gamma, totals, sums)"},
    {"search", search, METH_VARARGS, "search(bounds, values, result)"},
    {"digitize", digitize, METH_VARARGS, "digitize(bounds, values, result)"},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, -1, methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "INTERFACE", INTERFACE)) Py_CLEAR(module);
    return module;
}
