package shm

import (
	"errors"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// st_blocks does not say where a file's pages are, so a client can pass one with a hole from the start.
func TestAHoleThatTheCountOfBlocksHidesIsNeverFilled(t *testing.T) {
	err := TrapHoles()
	if err != nil {
		t.Skip(err)
	}
	const size = 4 << 20
	file, err := Create(size)
	must(t, err)
	must(t, unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, size/2))

	var holes int
	mapping, err := Adopt(file, size, true, func() { holes++ })
	must(t, err)
	defer mapping.Close()
	must(t, Copy(mapping.Memory[size/2:], []byte("whole")))
	err = Copy(mapping.Memory, []byte("hole"))
	allocated, _ := Allocated(file)
	if !errors.Is(err, ErrHole) || holes != 1 || allocated != size/2 {
		t.Fatalf("got %v, %d reports and %d bytes allocated", err, holes, allocated)
	}
}

func TestAMemfdOfHugePagesIsRefused(t *testing.T) {
	fd, err := unix.MemfdCreate("huge", unix.MFD_HUGETLB|unix.MFD_ALLOW_SEALING)
	if err != nil {
		t.Skip(err)
	}
	file := os.NewFile(uintptr(fd), "huge")
	defer file.Close()
	_, err = Adopt(file, 2<<20, true, nil)
	if err == nil || !strings.Contains(err.Error(), "huge pages") {
		t.Fatal(err)
	}
}

func TestOtherPanicsPassThroughTry(t *testing.T) {
	defer func() {
		if recover() == nil {
			t.Fatal("a nil pointer was taken for a hole")
		}
	}()
	var missing *int
	_ = Try(func() { *missing = 1 })
}
