package main

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"p2pd/client"
)

const shareBarWidth = 24

// printable escapes what a terminal would act on, since names and reasons come from other users and nodes.
func printable(text string) string {
	var out strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return out.String()
}

func bytesText(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }

func rateText(bytes int64, elapsed time.Duration) string {
	return humanize.SIWithDigits(float64(bytes)*8/max(elapsed, time.Microsecond).Seconds(), 2, "bit/s")
}

func count(n int, noun string) string { return english.Plural(n, noun, "") }

func printTable(out io.Writer, rows [][]string) {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = printable(cell)
		}
		fmt.Fprintln(table, strings.TrimRight("  "+strings.Join(cells, "\t"), "\t"))
	}
	table.Flush()
}

func printJSON(out io.Writer, value any) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// printShares shows how much of the data each outgoing link carried.
func printShares(out io.Writer, links []client.LinkStatus) {
	links = slices.DeleteFunc(slices.Clone(links), func(l client.LinkStatus) bool { return l.Role != "out" })
	var total, most int64 = 0, 1
	for _, l := range links {
		total, most = total+l.SentBytes, max(most, l.SentBytes)
	}
	rows := [][]string{{"LINK", "TRANSPORT", "INTERFACE", "CONGESTION", "CHUNKS", "SENT", "SHARE"}}
	for _, l := range links {
		share := fmt.Sprintf("%4.1f%% %s", 100*float64(l.SentBytes)/float64(max(total, 1)), strings.Repeat("█", int(l.SentBytes*shareBarWidth/most)))
		rows = append(rows, []string{strconv.Itoa(l.Tag), l.Transport, l.Interface, l.Congestion, strconv.FormatInt(l.SentChunks, 10), bytesText(l.SentBytes), share})
	}
	if len(links) == 0 {
		fmt.Fprintln(out, "  That was small enough to ride on the control link.")
		return
	}
	printTable(out, rows)
}
