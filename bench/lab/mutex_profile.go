//go:build mutexprofile

// bench/locks.py lays this file over cmd/p2pd, so that a daemon which is otherwise the real one profiles its locks.

package main

import (
	"bytes"
	"log"
	"os"
	"os/signal"
	"runtime"
	"runtime/pprof"
	"syscall"
)

// On SIGUSR1 the daemon writes every wait so far to the file that MUTEX_PROFILE names.
func init() {
	path := os.Getenv("MUTEX_PROFILE")
	if path == "" {
		return
	}
	runtime.SetMutexProfileFraction(1)

	requests := make(chan os.Signal, 1)
	signal.Notify(requests, syscall.SIGUSR1)
	go func() {
		for range requests {
			err := writeMutexProfile(path)
			if err != nil {
				log.Fatal(err)
			}
		}
	}()
}

// writeMutexProfile makes the file appear whole.
func writeMutexProfile(path string) error {
	const asText = 1
	var text bytes.Buffer
	err := pprof.Lookup("mutex").WriteTo(&text, asText)
	if err != nil {
		return err
	}
	err = os.WriteFile(path+".part", text.Bytes(), 0o600)
	if err != nil {
		return err
	}
	return os.Rename(path+".part", path)
}
