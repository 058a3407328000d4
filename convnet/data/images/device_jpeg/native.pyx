"""Reads JPEG files and plans their decoding without the GIL, and launches the stages. See the headers beside this."""

from libcpp.string cimport string
from libcpp.vector cimport vector

from cudamat.runtime.work cimport Grid, Work

import os

cdef extern from "planner.hpp" namespace "jpeg" nogil:
    enum: STAGES
    struct CScan "jpeg::Scan":
        int width, height, orientation, bytes
    struct Stored:
        CScan scan
        size_t address
    struct Rectangle:
        int left, top, width, height
    struct Crop:
        Rectangle reach, to
        double box[4]
        bint is_mirrored
    struct CLayout "jpeg::Layout":
        int reduction
        vector[Crop] crops
    struct Format:
        int width, height, bands, filter, background
        bint is_bgr
    struct Failure:
        int in_codes, in_range
    struct CPass "jpeg::Pass":
        int round
    cppclass Arena:
        size_t address, capacity, used
        unsigned char* on_host
    cppclass CReader "jpeg::Reader":
        vector[Stored] read(const vector[string]&, unsigned char*, size_t) except +
    cppclass Planner[Memory]:
        Planner(Format, Memory, Memory, int, int) except +
        CPass arguments "pass"
        Memory uploaded
        int widths[STAGES]
        bint add(const Stored&, const CLayout&, unsigned char*) except +
        int rounds()
        int height_of(int)

cdef extern from "host_stages.hpp" namespace "jpeg" nogil:
    void run_on_host(int, const CPass&, int, int) except +
    int threads_of(int)

STAGE_COUNT = STAGES


cdef class Scan:
    """Describes a file that has been read. Its data is at `address`, which its reader gives as an offset."""

    cdef Stored stored

    @property
    def shape(self):
        return self.stored.scan.width, self.stored.scan.height, self.stored.scan.orientation

    @property
    def address(self):
        return self.stored.address

    @address.setter
    def address(self, size_t address):
        self.stored.address = address


cdef class Reader:
    cdef CReader reader

    def read(self, paths, unsigned char[::1] out not None):
        """Returns a `Scan` or None for each of the first files, as many as fit in `out`, and the bytes that they take."""
        cdef vector[string] names = [os.fsencode(path) for path in paths]
        cdef vector[Stored] results
        cdef unsigned char* start = &out[0]
        cdef size_t used = 0
        cdef Scan scan
        with nogil:
            results = self.reader.read(names, start, out.shape[0])
        scans = []
        for stored in results:
            scan = Scan.__new__(Scan)
            scan.stored, used = stored, used + stored.scan.bytes
            scans.append(scan if stored.scan.bytes else None)
        return scans, used


cdef class Layout:
    """Holds an image's reduction, and for each view (reach, box, offset, size, is_mirrored). See `Crop`."""

    cdef CLayout layout

    def __init__(self, int reduction, crops):
        cdef Crop crop
        self.layout.reduction = reduction
        for (left, top, right, bottom), box, (x, y), (width, height), is_mirrored in crops:
            crop.reach, crop.to = Rectangle(left, top, right - left, bottom - top), Rectangle(x, y, width, height)
            crop.box, crop.is_mirrored = box, is_mirrored
            self.layout.crops.push_back(crop)


cdef class HostStage(Work):
    """Runs a stage on the calling thread."""

    cdef int number

    def __init__(self, int number):
        self.number = number

    cdef run(self, void* arguments, Grid grid, size_t stream):
        with nogil:
            run_on_host(self.number, (<CPass*>arguments)[0], grid.blocks_x, grid.blocks_y)


cdef class Pass:
    """Plans the first `count` of the `images`, which are all that fit. Each is a scan, a layout and its rows' address.

    The plan is written to `staging`, whose first `nbytes` must be copied to the buffer `plan` before `launch`. Then its
    first `failure_bytes` must be copied back before `failures`.
    """

    cdef Planner[Arena]* planner
    cdef unsigned char[::1] staging
    cdef readonly int count

    def __init__(self, images, Format format, unsigned char[::1] staging not None, plan, workspace):
        cdef Arena uploaded, scratch
        cdef vector[Stored] scans
        cdef vector[CLayout*] layouts
        cdef vector[size_t] rows
        cdef int views = 0
        uploaded.address, uploaded.capacity = plan.address, min(plan.nbytes, len(staging))
        uploaded.on_host, self.staging = &staging[0], staging
        scratch.address, scratch.capacity = workspace.address, workspace.nbytes
        for scan, layout, address in images:
            scans.push_back((<Scan?>scan).stored)
            layouts.push_back(&(<Layout?>layout).layout)
            rows.push_back(address)
            views += layouts.back().crops.size()
        self.planner = new Planner[Arena](format, uploaded, scratch, scans.size(), views)
        with nogil:
            while self.count < <int>scans.size() and self.planner.add(
                    scans[self.count], layouts[self.count][0], <unsigned char*>rows[self.count]):
                self.count += 1

    def __dealloc__(self):
        del self.planner

    @property
    def nbytes(self):
        return self.planner.uploaded.used

    @property
    def failure_bytes(self):
        return self.count * sizeof(Failure)

    def launch(self, stages, size_t stream):
        """Queues the stages, which are kernels or `HostStage`s."""
        cdef CPass arguments = self.planner.arguments
        cdef Grid grid
        for number in range(STAGES):
            grid = Grid(self.planner.widths[number], self.planner.height_of(number), threads_of(number), 0)
            for arguments.round in range(1 if number else self.planner.rounds()):
                (<Work?>stages[number]).run(&arguments, grid, stream)

    def failures(self):
        """Returns whether each image must be decoded on the CPU after all."""
        cdef Failure* failures = <Failure*>&self.staging[0]
        return [bool(failures[i].in_codes or failures[i].in_range) for i in range(self.count)]
