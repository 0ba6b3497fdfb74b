package lifeline_test

import (
	"context"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"p2pd/internal/lifeline"
)

// kernelVariable makes the test binary a client, and says what its kernel gives.
const kernelVariable = "LIFELINE_TEST_KERNEL"

func TestMain(m *testing.M) {
	kernel := os.Getenv(kernelVariable)
	if kernel == "" {
		os.Exit(m.Run())
	}
	if err := beClient(kernel); err != nil {
		panic(err)
	}
}

func beClient(kernel string) error {
	conn, err := net.FileConn(os.Stdin)
	if err != nil {
		return err
	}
	if kernel == "no pidfd" {
		if err := forbidPidfds(); err != nil {
			return err
		}
	}
	if err := lifeline.Send(conn.(*net.UnixConn), []byte("h")); err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, conn)
	return err
}

// forbidPidfds makes pidfd_open fail for the calling goroutine as it does under gVisor.
func forbidPidfds() error {
	runtime.LockOSThread()
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the number of the call
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_PIDFD_OPEN, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return errno
	}
	return nil
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// startClient returns a client's process and the descriptor that it passed. Its socket stays open until the test ends.
func startClient(t *testing.T, kernel string) (*os.Process, int) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	theirs := os.NewFile(uintptr(ends[1]), "the client's socket")
	client := exec.CommandContext(t.Context(), os.Args[0])
	client.Env, client.Stdin, client.Stderr = append(os.Environ(), kernelVariable+"="+kernel), theirs, os.Stderr
	must(t, client.Start())
	t.Cleanup(func() {
		_ = client.Wait() // it was killed
		theirs.Close()
		unix.Close(ends[0])
	})

	control := make([]byte, unix.CmsgSpace(4))
	_, _, _, _, err = unix.Recvmsg(ends[0], make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
	must(t, err)
	messages, err := unix.ParseSocketControlMessage(control)
	must(t, err)
	passed, err := unix.ParseUnixRights(&messages[0])
	must(t, err)
	return client.Process, passed[0]
}

func TestALifelineTellsOfItsProcesssEndAndOfNothingElse(t *testing.T) {
	for _, kernel := range []string{"pidfd", "no pidfd"} {
		t.Run(kernel, func(t *testing.T) {
			client, passed := startClient(t, kernel)
			defer unix.Close(passed)
			watch := func() func(context.Context) bool {
				duplicate, err := unix.Dup(passed)
				must(t, err)
				await, err := lifeline.Watch(os.NewFile(uintptr(duplicate), "lifeline"))
				must(t, err)
				return await
			}
			whileAlive, onceKilled := watch(), watch()

			briefly, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
			defer cancel()
			if whileAlive(briefly) {
				t.Error("a live process was taken for dead")
			}

			must(t, client.Kill())
			patiently, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			if !onceKilled(patiently) {
				t.Error("a killed process was taken for alive")
			}
		})
	}
}
