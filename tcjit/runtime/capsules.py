"""Looking inside Python's capsules."""

import ctypes

# Private prototypes, since other libraries set the argument types of the shared ones to suit themselves.
_get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule_name(capsule: object) -> bytes:
    return bytes(_get_name(capsule))


def capsule_pointer(capsule: object) -> int:
    return int(_get_pointer(capsule, capsule_name(capsule)))
