package keyfile

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

func TestAWatchPassesOverAFileThatIsStillBeingWritten(t *testing.T) {
	path := filepath.Join(t.TempDir(), "key")
	synctest.Test(t, func(t *testing.T) {
		settled := make(chan string, 16)
		go Watch(t.Context(), path, func(c Content) { settled <- c.Text })

		// Each text is there for one reading.
		time.Sleep(pollInterval / 2)
		for _, text := range []string{"old", "old", "", "half", "half and half", "half and half"} {
			err := os.WriteFile(path, []byte(text), 0o600)
			if err != nil {
				t.Fatal(err)
			}
			time.Sleep(pollInterval)
		}

		var got []string
		for len(settled) > 0 {
			got = append(got, <-settled)
		}
		if !slices.Equal(got, []string{"old", "half and half"}) {
			t.Fatalf("it acted on %q", got)
		}
	})
}

func TestAPipeInPlaceOfTheFileIsNotOpened(t *testing.T) {
	path := filepath.Join(t.TempDir(), "key")
	err := syscall.Mkfifo(path, 0o600)
	if err != nil {
		t.Fatal(err)
	}
	_, err = Reread(path).Keys()
	if err == nil || !strings.Contains(err.Error(), "not a regular file") {
		t.Fatal("the error is", err)
	}
}
