package main

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf16"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/mitchellh/go-wordwrap"
	"github.com/rivo/uniseg"

	"p2pd/client"
)

const (
	shareBarWidth = 24
	columnGap     = "  "
)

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

func speedText(bytesPerSecond float64) string {
	value, prefix := humanize.ComputeSI(significant(math.Round(8 * bytesPerSecond)))
	return fmt.Sprintf("%.3g %sbit/s", value, prefix)
}

func secondsText(seconds float64) string {
	if seconds >= time.Minute.Seconds() {
		return time.Duration(seconds * float64(time.Second)).Round(time.Second).String()
	}
	value, prefix := humanize.ComputeSI(significant(seconds))
	return fmt.Sprintf("%.3g%ss", value, prefix)
}

// significant rounds to three digits before a unit is chosen, so that 999.7 does not become 1e+03.
func significant(value float64) float64 {
	rounded, _ := strconv.ParseFloat(fmt.Sprintf("%.3g", value), 64)
	return rounded
}

// printTable aligns by the cells that a terminal gives to each character, which text/tabwriter does not.
func printTable(out io.Writer, rows [][]string) {
	widths := columnWidths(rows)
	for _, row := range rows {
		line := ""
		for i, cell := range row {
			cell = printable(cell)
			line += columnGap + cell + strings.Repeat(" ", widths[i]-uniseg.StringWidth(cell))
		}
		fmt.Fprintln(out, strings.TrimRight(line, " "))
	}
}

func columnWidths(rows [][]string) map[int]int {
	widths := map[int]int{}
	for _, row := range rows {
		for i, cell := range row {
			widths[i] = max(widths[i], uniseg.StringWidth(printable(cell)))
		}
	}
	return widths
}

func tableWidth(rows [][]string) (total int) {
	for _, width := range columnWidths(rows) {
		total += len(columnGap) + width
	}
	return total
}

func withHeader(rows [][]string, header ...string) [][]string {
	if len(rows) == 0 {
		return nil
	}
	return append([][]string{header}, rows...)
}

func withoutColumn(rows [][]string, column int) [][]string {
	for i := range rows {
		rows[i] = slices.Delete(rows[i], column, column+1)
	}
	return rows
}

// printMore ends a list that has been cut short by so many items.
func printMore(out io.Writer, more int) {
	if more > 0 {
		fmt.Fprintf(out, "  and %d more, which --json has\n", more)
	}
}

func printSection(out io.Writer, title string, rows [][]string) {
	if len(rows) > 0 {
		fmt.Fprintf(out, "\n%s\n", title)
		printTable(out, rows)
	}
}

// printProse wraps only for a terminal, so that a line can be found whole in a file.
func printProse(out io.Writer, indent, text string) {
	text = printable(text)
	if width, _, ok := terminalSize(out); ok {
		text = wrap(text, width, indent+columnGap)
	}
	fmt.Fprintln(out, indent+text)
}

var backquoted = regexp.MustCompile("`[^`]*`")

// wrap indents the later lines of printable text. It keeps a command in backquotes on one line, so that it can be copied.
func wrap(text string, width int, indent string) string {
	text = backquoted.ReplaceAllStringFunc(text, func(command string) string { return strings.ReplaceAll(command, " ", "\x00") })
	return strings.NewReplacer("\x00", " ", "\n", "\n"+indent).Replace(wordwrap.WrapString(text, uint(max(width-len(indent), 1))))
}

func printJSON(out io.Writer, value any) error {
	var encoded strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	if err == nil {
		_, err = io.WriteString(out, printableJSON(encoded.String()))
	}
	return err
}

// printableJSON escapes what the encoder lets through and a terminal may act on, such as U+009B. It occurs only within strings.
func printableJSON(text string) string {
	var out strings.Builder
	for _, r := range text {
		if r == '\n' || unicode.IsGraphic(r) {
			out.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&out, `\u%04x`, unit)
		}
	}
	return out.String()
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
		rows = append(rows, []string{strconv.Itoa(l.Tag), carrierText(l), l.Interface, l.Congestion, strconv.FormatInt(l.SentChunks, 10), bytesText(l.SentBytes), share})
	}
	if len(links) == 0 {
		fmt.Fprintln(out, "  That was small enough to ride on the control link.")
		return
	}
	printTable(out, rows)
}
