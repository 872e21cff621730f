/* The calls to the system that store a batch of small files, for small_files.py. */

#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <stdio.h>
#include <unistd.h>

/* A signal for Python may reach this thread. */
#define UNINTERRUPTED(result, call) \
    do result = (call); while (result < 0 && errno == EINTR)

static int begin_writing(int descriptor, const char *contents, size_t size) {
    for (ssize_t written; size; contents += written, size -= written) {
        UNINTERRUPTED(written, write(descriptor, contents, size));
        if (written < 0) return errno;
    }
#ifdef __linux__
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
#endif
    return 0;
}

/* Returns 0, or the number of the first error. */
int write_synced(int count, const char **paths, const char **contents, const size_t *sizes) {
    int descriptors[count], opened = 0, error = 0, result;
    for (int index = 0; index < count && !error; index++) {
        UNINTERRUPTED(result, open(paths[index], O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
        if (result >= 0) descriptors[opened++] = result;
        error = result < 0 ? errno : begin_writing(result, contents[index], sizes[index]);
    }
    for (int index = 0; index < opened; index++) {
        if (!error) {
            UNINTERRUPTED(result, fsync(descriptors[index]));
            if (result < 0) error = errno;
        }
        close(descriptors[index]);
    }
    return error;
}

/* Returns how many came before the first that failed, whose error's number goes into `error`. */
int rename_all(int count, const char **sources, const char **targets, int *error) {
    int done = 0;
    while (done < count && !rename(sources[done], targets[done])) done++;
    *error = done < count ? errno : 0;
    return done;
}
