package chunk

import (
	"math"
	"sync"
)

const (
	// A sample is made of windows of one cache line. At this size the widest layout has two bytes
	// for each of a plane's 256 values, which is enough to tell noise from a saving of a few percent.
	windowSize  = 64
	windowCount = 64
	sampleSize  = windowSize * windowCount
)

type sample [sampleSize]byte

// take copies a window from each equal part of data, or all of data if it fits.
// A byte's position within its element is the same in the sample as in data.
func (s *sample) take(data []byte) []byte {
	if len(data) <= sampleSize {
		return s[:copy(s[:], data)]
	}
	// Even steps would meet the same columns in every row of a matrix, so the place in each part
	// comes from a linear congruential generator (Knuth's).
	windows, random := len(data)/windowSize, uint64(0)
	for i := range windowCount {
		random = random*6364136223846793005 + 1442695040888963407
		first, end := i*windows/windowCount, (i+1)*windows/windowCount
		chosen := first + int(random>>32*uint64(end-first)>>32)
		*(*[windowSize]byte)(s[i*windowSize:]) = [windowSize]byte(data[chosen*windowSize:])
	}
	return s[:]
}

// A histogram counts each value of a byte.
type histogram [256]uint32

// lanes are the histograms of the bytes at each position modulo maxWidth.
type lanes [maxWidth]histogram

func (l *lanes) count(data []byte) {
	for ; len(data) >= maxWidth; data = data[maxWidth:] {
		l[0][data[0]]++
		l[1][data[1]]++
		l[2][data[2]]++
		l[3][data[3]]++
		l[4][data[4]]++
		l[5][data[5]]++
		l[6][data[6]]++
		l[7][data[7]]++
	}
	for i, b := range data {
		l[i][b]++
	}
}

// fold turns the lanes of elements twice as wide into those of the given width.
func (l *lanes) fold(width int) {
	for i := range width {
		into, from := &l[i], &l[width+i]
		for value := range into {
			into[value] += from[value]
		}
	}
}

// count sets h to the histogram of data.
func (h *histogram) count(data []byte) {
	// With one table, each count of a common value would wait for the one before.
	var l lanes
	l.count(data)
	for value := range h {
		h[value] = l[0][value] + l[1][value] + l[2][value] + l[3][value] + l[4][value] + l[5][value] + l[6][value] + l[7][value]
	}
}

// sample sets h to the histogram of a sample of data, and returns the sample's length.
func (h *histogram) sample(data []byte) int {
	var s sample
	sampled := s.take(data)
	h.count(sampled)
	return len(sampled)
}

// entropy estimates the bits in a byte of the data that h has counted a sample of.
func (h *histogram) entropy() float64 {
	terms := entropyTerms()
	var total, sum uint32
	for _, n := range h {
		total += n
		sum += terms[n]
	}
	if total == 0 {
		return 8
	}
	bits := math.Log2(float64(total)) - float64(sum)/termScale/float64(total) + termShift
	return min(max(bits, 0), 8)
}

const (
	// termScale is the fixed-point unit of entropyTerms.
	termScale = 1 << 12

	// termShift, (γ + ln 2) / ln 2, is added to every logarithm in entropyTerms so that none is negative.
	termShift = 0.5772156649015329/math.Ln2 + 1
)

// entropyTerms has what stands for n·log2(n) in Grassberger's estimator (arXiv:physics/0307138).
// With the plain formula, a small sample of noise looks compressible.
var entropyTerms = sync.OnceValue(func() *[sampleSize + 1]uint32 {
	terms, logarithm := new([sampleSize + 1]uint32), 0.0
	for n := 2; n < len(terms); n++ {
		if n%2 == 0 {
			logarithm += 2 / float64(n-1) / math.Ln2
		}
		terms[n] = uint32(float64(n) * logarithm * termScale)
	}
	return terms
})
